allsum_test(client SOURCES api_test.cpp collectives_test.cpp zero_copy_test.cpp LINKS allsum allsum_test_reference)
add_dependencies(client_test allsum-server)
allsum_test(balancer SOURCES balancer_test.cpp LINKS allsum_client_core)
