allsum_test(server SOURCES parts_test.cpp server_test.cpp tls_test.cpp LINKS allsum allsum_server_runtime allsum_test_reference)
add_dependencies(server_test allsum-server)
