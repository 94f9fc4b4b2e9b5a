allsum_library(allsum_test_workload SOURCES workload.cpp LINKS allsum allsum_test_reference)

allsum_program(checked-worker UNOPTIMISED SOURCES worker.cpp LINKS allsum_test_workload)
allsum_program(guest-host UNOPTIMISED SOURCES host.cpp LINKS allsum_test_workload ${CMAKE_DL_LIBS})
allsum_program(unloading-host UNOPTIMISED SOURCES unloading_host.cpp LINKS ${CMAKE_DL_LIBS})
target_include_directories(unloading-host PRIVATE ${PROJECT_SOURCE_DIR}/client/include)

allsum_test(faults
  SOURCES caller.cpp relay.cpp scene.cpp damage_test.cpp errors_test.cpp failover_test.cpp guest_test.cpp
          patience_test.cpp rejoin_test.cpp security_test.cpp
  LINKS allsum_test_workload allsum_channel)
add_dependencies(faults_test allsum-server checked-worker guest-host unloading-host)
