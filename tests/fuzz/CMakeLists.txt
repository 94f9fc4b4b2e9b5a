add_library(allsum_fuzz_smoke OBJECT smoke.cpp)

# NAME.cpp becomes bin/fuzz_NAME_smoke, which CTest runs, and under scripts/fuzz also bin/fuzz_NAME.
function(allsum_fuzzer name)
  allsum_library(fuzz_${name}_target SOURCES ${name}.cpp LINKS ${ARGN})
  add_executable(fuzz_${name}_smoke $<TARGET_OBJECTS:allsum_fuzz_smoke>)
  target_link_libraries(fuzz_${name}_smoke PRIVATE fuzz_${name}_target)
  allsum_command_test(fuzz_${name} fuzz_${name}_smoke)
  if(CMAKE_CXX_FLAGS MATCHES "fuzzer-no-link")
    allsum_program(fuzz_${name} SOURCES entry.cpp LINKS fuzz_${name}_target -fsanitize=fuzzer)
  endif()
endfunction()

allsum_fuzzer(reducer allsum_channel allsum_server_core)
allsum_fuzzer(worker allsum_channel allsum_client_core)
allsum_fuzzer(metrics allsum_server_core)
allsum_fuzzer(plugin allsum_nccl_wire)
allsum_fuzzer(status allsum_status_report)
