allsum_test(hosts SOURCES combining_test.cpp host_faults_test.cpp own_reducer_test.cpp LINKS allsum_test_faults)
add_dependencies(hosts_test allsum-server allsum-cli checked-worker)
