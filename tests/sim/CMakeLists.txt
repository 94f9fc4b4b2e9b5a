allsum_program(simulator
  SOURCES arithmetic.cpp buffers.cpp main.cpp network.cpp plan.cpp reducer.cpp run.cpp worker.cpp
  LINKS allsum_client_core allsum_server_core allsum_test_reference)

# The linker's name for reduce::fold. If its signature changes, the link fails.
set(fold _ZN6allsum6reduce4foldENS_5proto5DtypeENS1_2OpESt4spanIKPKSt4byteLm18446744073709551615EEPS5_m)
set_source_files_properties(arithmetic.cpp PROPERTIES COMPILE_DEFINITIONS FOLD_SYMBOL="${fold}")
target_link_options(simulator PRIVATE LINKER:--wrap=${fold})

# It has one thread, so ThreadSanitizer has nothing to find in it.
if(NOT ALLSUM_SANITIZE STREQUAL "thread")
  add_test(NAME simulator_runs COMMAND simulator runs 4000)
  add_test(NAME simulator_cuts COMMAND simulator cuts)
  add_test(NAME simulator_flips COMMAND simulator flips)
  set_tests_properties(simulator_runs simulator_cuts simulator_flips PROPERTIES TIMEOUT 600)
  # Rare endings that the first seeds do not reach.
  foreach(seed 9686 33491 107879 325858 549019)
    add_test(NAME simulator_seed_${seed} COMMAND simulator runs 1 ${seed})
  endforeach()
endif()
