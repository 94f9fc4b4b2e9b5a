allsum_test(server SOURCES server_test.cpp LINKS allsum allsum_test_reference)
add_dependencies(server_test allsum-server)
