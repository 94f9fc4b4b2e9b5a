allsum_program(elastic-worker SOURCES worker.cpp LINKS allsum allsum_base)

allsum_test(elastic SOURCES changes_test.cpp processes_test.cpp LINKS allsum_test_faults)
add_dependencies(elastic_test allsum-server elastic-worker)
