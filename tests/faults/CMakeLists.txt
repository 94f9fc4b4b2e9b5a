allsum_library(allsum_test_workload SOURCES workload.cpp LINKS allsum allsum_test_reference)
allsum_library(allsum_test_faults UNOPTIMISED SOURCES relay.cpp fixtures.cpp LINKS allsum_test_workload allsum_test_support)

allsum_program(checked-worker UNOPTIMISED SOURCES worker.cpp LINKS allsum_test_workload)
allsum_program(awkward-app UNOPTIMISED SOURCES awkward_app.cpp LINKS allsum_test_workload ${CMAKE_DL_LIBS})
allsum_program(unloading-app UNOPTIMISED SOURCES unloading_app.cpp LINKS ${CMAKE_DL_LIBS})
target_include_directories(unloading-app PRIVATE ${PROJECT_SOURCE_DIR}/client/include)

allsum_test(faults
  SOURCES damage_test.cpp errors_test.cpp failover_test.cpp application_test.cpp
          waiting_test.cpp rejoin_test.cpp security_test.cpp
  LINKS allsum_test_faults)
add_dependencies(faults_test allsum-server checked-worker awkward-app unloading-app)
