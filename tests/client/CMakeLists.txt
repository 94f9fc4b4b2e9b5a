allsum_test(client SOURCES collectives_test.cpp LINKS allsum allsum_test_reference)
add_dependencies(client_test allsum-server)
