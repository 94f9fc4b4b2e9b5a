if(ALLSUM_SANITIZE)
  return()
endif()

foreach(benchmark allreduce kernels nccl speed)
  add_subdirectory(${benchmark})
endforeach()

# Short runs, which check every sum and keep the commands working. They judge no time.
set(here ${CMAKE_CURRENT_SOURCE_DIR})
allsum_command_test("benchmarks: compare" ${here}/allreduce/compare.py --build ${PROJECT_BINARY_DIR} --json
                    --workers 3 --reducers 2 --sizes 4,100004 --calls 3 --contenders allsum,star)
allsum_command_test("benchmarks: soak" ${here}/faults/soak.py --build ${PROJECT_BINARY_DIR}
                    --minutes 0.15 --mbit 20 --encrypt)
set_tests_properties("benchmarks: compare" "benchmarks: soak" PROPERTIES LABELS lab)
set_tests_properties("benchmarks: compare" PROPERTIES PASS_REGULAR_EXPRESSION ": 4,.*allsum.*star.*: 100004,.*allsum.*star")
