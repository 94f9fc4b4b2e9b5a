allsum_program(simulator
  SOURCES buffers.cpp communicator.cpp elastic_scenario.cpp elastic_worker.cpp lineage.cpp main.cpp network.cpp
          reducer.cpp run.cpp scenario.cpp stage.cpp worker.cpp
  LINKS allsum_client_core allsum_server_core allsum_test_reference)

# The linker's name for the reduce::fold of wire_codec.hpp. If its signature changes, the link fails.
set(fold _ZN6allsum6reduce4foldENS_5proto10WireFormatENS1_2OpESt4spanIKPKSt4byteLm18446744073709551615EEPS5_m)
set_source_files_properties(stage.cpp PROPERTIES COMPILE_DEFINITIONS FOLD_SYMBOL="${fold}")
target_link_options(simulator PRIVATE LINKER:--wrap=${fold})

if(ALLSUM_SANITIZE)
  allsum_command_test(simulator_runs simulator runs 1000)
  return()
endif()
allsum_command_test(simulator_runs simulator runs 4000)
foreach(command cuts deaths flips limits)
  allsum_command_test(simulator_${command} simulator ${command})
endforeach()
allsum_command_test(simulator_weakenings_apply python3 ${CMAKE_CURRENT_SOURCE_DIR}/weaken.py --check)
