if(NOT TARGET allsum-cuda)
  return()
endif()

# ---- On the double. double/ has the build tree's layout, so the checks for real GPUs run there too. ----
set(double ${PROJECT_BINARY_DIR}/double)
file(MAKE_DIRECTORY ${double}/bin ${double}/lib)
file(CREATE_LINK libcuda.so.1 ${double}/lib/libnccl.so.2 SYMBOLIC)
foreach(program allsum allsum-server)
  file(CREATE_LINK ../../bin/${program} ${double}/bin/${program} SYMBOLIC)
endforeach()

add_library(cuda_double SHARED double/clique.cpp double/device.cpp double/driver.cpp double/memory.cpp
                               double/nccl.cpp double/runtime.cpp)
target_link_libraries(cuda_double PUBLIC allsum_cuda_headers PRIVATE allsum_reduce Threads::Threads rt)
target_precompile_headers(cuda_double REUSE_FROM pch_optimised)
set_target_properties(cuda_double PROPERTIES OUTPUT_NAME cuda SOVERSION 1 LIBRARY_OUTPUT_DIRECTORY ${double}/lib)

allsum_library(cuda_trial SOURCES trial.cpp LINKS allsum-cuda allsum_cuda_headers allsum_test_reference)
allsum_library(cuda_check_main SOURCES ../gpu/cuda_check.cpp LINKS cuda_trial)
file(CONFIGURE OUTPUT empty.cpp CONTENT "")

allsum_test(cuda SOURCES ordering_test.cpp results_test.cpp failure_test.cpp exit_test.cpp world.cpp
            LINKS cuda_trial cuda_double)
allsum_program(cuda-check-on-double UNOPTIMISED SOURCES empty.cpp LINKS cuda_check_main cuda_double)
allsum_program(train-cuda-on-double UNOPTIMISED SOURCES train_on_double.cpp LINKS allsum-cuda cuda_double)
target_include_directories(train-cuda-on-double PRIVATE ${PROJECT_SOURCE_DIR}/client/examples)
foreach(program cuda-check train-cuda)
  set_target_properties(${program}-on-double PROPERTIES OUTPUT_NAME ${program} RUNTIME_OUTPUT_DIRECTORY ${double}/bin)
endforeach()
add_dependencies(cuda_test allsum-server)
add_dependencies(cuda-check-on-double allsum-cli)

allsum_command_test(cuda_programs env CHECKED_BUILD=${double} LD_LIBRARY_PATH=${double}/lib DOUBLE_GPUS=4 RANK_SECONDS=300
                    TIMED_BYTES=8388608 bash ${PROJECT_SOURCE_DIR}/tests/gpu/check-cuda.sh)

if(ALLSUM_SANITIZE)
  return()
endif()

file(GENERATE OUTPUT ${double}/link-inputs CONTENT
  "$<TARGET_OBJECTS:allsum-cuda>;$<TARGET_FILE:allsum_gpu>;$<TARGET_FILE:allsum_net>;$<TARGET_FILE:allsum_config>;$<TARGET_FILE:allsum_proto>;$<TARGET_FILE:allsum_base>;$<TARGET_FILE:allsum>")
allsum_command_test(cuda_waits python3 ${CMAKE_CURRENT_SOURCE_DIR}/remove_waits.py ${PROJECT_BINARY_DIR})

# ---- Against the real libraries ----
find_package(CUDAToolkit REQUIRED QUIET)
allsum_program(cuda-check UNOPTIMISED SOURCES empty.cpp LINKS cuda_check_main CUDA::cudart)

find_library(NCCL_LIBRARY nccl HINTS ${NCCL_INCLUDE_DIR}/../lib ${CUDAToolkit_LIBRARY_DIR})
if(NCCL_LIBRARY AND TARGET CUDA::cuda_driver)
  allsum_program(cuda_link_check UNOPTIMISED SOURCES link_check.cpp LINKS allsum_gpu CUDA::cuda_driver ${NCCL_LIBRARY})
else()
  message(STATUS "Leaving out the link against the real NCCL and CUDA driver: one of them was not found")
endif()

allsum_command_test(cuda_absent env CXX=${CMAKE_CXX_COMPILER} CMAKE=${CMAKE_COMMAND}
                    ${CMAKE_CURRENT_SOURCE_DIR}/absent_test.sh ${PROJECT_BINARY_DIR})
