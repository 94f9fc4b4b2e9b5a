allsum_test(client SOURCES api_test.cpp collectives_test.cpp traffic_test.cpp zero_copy_test.cpp LINKS allsum allsum_test_reference)
add_dependencies(client_test allsum-server)
allsum_test(client_core SOURCES balancer_test.cpp membership_test.cpp LINKS allsum_client_core LABELS plain)
allsum_test(client_config SOURCES config_test.cpp LINKS allsum_client_config)

add_test(NAME client_lab COMMAND python3 ${CMAKE_CURRENT_SOURCE_DIR}/lab_test.py ${PROJECT_BINARY_DIR})
add_test(NAME job_names_lab COMMAND python3 ${CMAKE_CURRENT_SOURCE_DIR}/job_names_lab_test.py ${PROJECT_BINARY_DIR})
set_tests_properties(client_lab job_names_lab PROPERTIES TIMEOUT 300 SKIP_RETURN_CODE 77 LABELS lab)
