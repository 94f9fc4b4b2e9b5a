allsum_library(allsum_reduce_comparisons SOURCES comparisons.cpp LINKS allsum_reduce allsum_test_reference)
allsum_test(reduce SOURCES reduce_test.cpp LINKS allsum_reduce_comparisons)

if(NOT ALLSUM_SANITIZE AND CMAKE_SYSTEM_PROCESSOR MATCHES "^(x86_64|AMD64|amd64)$")
  allsum_program(reduce_emulated_check SOURCES emulated_check.cpp LINKS allsum_reduce_comparisons)

  set(here ${CMAKE_CURRENT_SOURCE_DIR})
  allsum_command_test(reduce_neon ${here}/neon.sh ${XSIMD_INCLUDE_DIR} ${CMAKE_CURRENT_BINARY_DIR}/neon)
  allsum_command_test(reduce_older_processors ${here}/older_processors.sh $<TARGET_FILE:reduce_emulated_check>)
  allsum_command_test(reduce_no_shared_code ${here}/no_shared_code.sh ${CMAKE_NM} $<TARGET_FILE:allsum_reduce>)
endif()
