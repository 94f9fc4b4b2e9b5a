allsum_test(client SOURCES api_test.cpp collectives_test.cpp failure_test.cpp sharing_test.cpp traffic_test.cpp zero_copy_test.cpp LINKS allsum allsum_test_reference)
add_dependencies(client_test allsum-server)
if(NOT ALLSUM_SANITIZE STREQUAL "thread")  # ThreadSanitizer can find nothing in these
  allsum_test(client_core SOURCES capacity_tuner_test.cpp config_test.cpp data_path_test.cpp membership_test.cpp weight_tuner_test.cpp
    LINKS allsum_client_core allsum_client_config)
endif()
