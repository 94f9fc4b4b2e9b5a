allsum_library(allsum_reduce_comparisons SOURCES comparisons.cpp LINKS allsum_reduce allsum_test_reference)
allsum_test(reduce SOURCES reduce_test.cpp LINKS allsum_reduce_comparisons)

if(CMAKE_SYSTEM_PROCESSOR MATCHES "^(x86_64|AMD64|amd64)$")
  allsum_program(reduce_emulated_check SOURCES emulated_check.cpp LINKS allsum_reduce_comparisons)

  set(here ${CMAKE_CURRENT_SOURCE_DIR})
  add_test(NAME reduce_neon COMMAND ${here}/neon.sh ${XSIMD_INCLUDE_DIR} ${CMAKE_CURRENT_BINARY_DIR}/neon)
  add_test(NAME reduce_older_processors COMMAND ${here}/older_processors.sh $<TARGET_FILE:reduce_emulated_check>)
  add_test(NAME reduce_no_shared_code COMMAND ${here}/no_shared_code.sh ${CMAKE_NM} $<TARGET_FILE:allsum_reduce>)
  set_tests_properties(reduce_neon reduce_older_processors reduce_no_shared_code
                       PROPERTIES TIMEOUT 600 SKIP_RETURN_CODE 77 LABELS plain)
endif()
