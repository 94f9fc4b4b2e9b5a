allsum_test(wires SOURCES wires_test.cpp LINKS allsum_test_faults)
add_dependencies(wires_test allsum-server)
