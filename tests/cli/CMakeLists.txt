allsum_test(cli SOURCES bench_test.cpp run_test.cpp LINKS allsum_commands)
add_dependencies(cli_test allsum-cli train)

add_test(NAME install COMMAND ${CMAKE_CURRENT_SOURCE_DIR}/install_test.sh ${PROJECT_BINARY_DIR})
set_tests_properties(install PROPERTIES TIMEOUT 600 LABELS plain
                     ENVIRONMENT "CXX=${CMAKE_CXX_COMPILER};CMAKE=${CMAKE_COMMAND}")

add_test(NAME lab COMMAND python3 ${CMAKE_CURRENT_SOURCE_DIR}/lab_test.py ${CMAKE_RUNTIME_OUTPUT_DIRECTORY})
set_tests_properties(lab PROPERTIES TIMEOUT 600 SKIP_RETURN_CODE 77 LABELS lab)
