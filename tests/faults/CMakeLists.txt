allsum_library(allsum_test_workload SOURCES workload.cpp LINKS allsum allsum_test_reference)
allsum_library(allsum_test_scene SOURCES caller.cpp relay.cpp scene.cpp
  LINKS allsum_test_workload allsum_test_support allsum_channel)
target_compile_options(allsum_test_scene PRIVATE -O0)

allsum_program(checked-worker SOURCES worker.cpp LINKS allsum_test_workload)
allsum_program(guest-host SOURCES host.cpp LINKS allsum_test_workload ${CMAKE_DL_LIBS})
allsum_program(unloading-host SOURCES unloading_host.cpp LINKS ${CMAKE_DL_LIBS})
target_include_directories(unloading-host PRIVATE ${PROJECT_SOURCE_DIR}/client/include)

set(programs)
foreach(topic failover rejoin errors guest security damage patience)
  allsum_program(${topic}_test SOURCES ${topic}_test.cpp LINKS allsum_test_scene)
  target_compile_options(${topic}_test PRIVATE -O0)
  add_dependencies(${topic}_test allsum-server checked-worker guest-host unloading-host)
  list(APPEND programs $<TARGET_FILE:${topic}_test>)
endforeach()
add_test(NAME faults COMMAND ${CMAKE_CURRENT_SOURCE_DIR}/side_by_side.sh ${programs})
set_tests_properties(faults PROPERTIES TIMEOUT 600)

add_test(NAME faults_lab COMMAND python3 ${CMAKE_CURRENT_SOURCE_DIR}/lab_test.py ${CMAKE_RUNTIME_OUTPUT_DIRECTORY})
set_tests_properties(faults_lab PROPERTIES TIMEOUT 600 SKIP_RETURN_CODE 77 LABELS lab)
