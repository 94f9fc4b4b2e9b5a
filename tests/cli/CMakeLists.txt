allsum_program(survivor UNOPTIMISED SOURCES survivor.cpp LINKS allsum)

allsum_test(cli SOURCES bench_test.cpp run_test.cpp LINKS allsum_commands allsum_test_reference)
add_dependencies(cli_test allsum-cli elastic-worker nccl-net-allsum survivor train)

if(NOT ALLSUM_SANITIZE)
  allsum_command_test(install env CXX=${CMAKE_CXX_COMPILER} CMAKE=${CMAKE_COMMAND}
                      ${CMAKE_CURRENT_SOURCE_DIR}/install_test.sh ${PROJECT_BINARY_DIR})
endif()
target_compile_options(train PRIVATE -O2)  # unoptimised, it takes a sanitizer most of a minute
