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
allsum_use_own_layer(cuda_double PRIVATE)
set_target_properties(cuda_double PROPERTIES OUTPUT_NAME cuda SOVERSION 1 LIBRARY_OUTPUT_DIRECTORY ${double}/lib)

allsum_library(cuda_trial SOURCES trial.cpp LINKS allsum-cuda allsum_cuda_headers allsum_test_reference)
allsum_library(cuda_check_main SOURCES ../gpu/cuda_check.cpp LINKS cuda_trial)
file(CONFIGURE OUTPUT empty.cpp CONTENT "")

allsum_test(cuda SOURCES ordering_test.cpp results_test.cpp failure_test.cpp exit_test.cpp world.cpp
            LINKS cuda_trial cuda_double)
allsum_program(cuda-check-on-double SOURCES empty.cpp LINKS cuda_check_main cuda_double)
allsum_program(train-cuda-on-double SOURCES train_on_double.cpp LINKS allsum-cuda cuda_double)
target_include_directories(train-cuda-on-double PRIVATE ${PROJECT_SOURCE_DIR}/client/examples)
foreach(program cuda-check train-cuda)
  set_target_properties(${program}-on-double PROPERTIES OUTPUT_NAME ${program} RUNTIME_OUTPUT_DIRECTORY ${double}/bin)
endforeach()
add_dependencies(cuda_test allsum-server)
add_dependencies(cuda-check-on-double allsum-cli)

add_test(NAME cuda_programs COMMAND bash ${PROJECT_SOURCE_DIR}/tests/gpu/check-cuda.sh)
set_tests_properties(cuda_programs PROPERTIES TIMEOUT 600 ENVIRONMENT
  "CHECKED_BUILD=${double};LD_LIBRARY_PATH=${double}/lib;DOUBLE_GPUS=4;RANK_SECONDS=300;TIMED_BYTES=8388608")

if(ALLSUM_SANITIZE)
  return()
endif()

file(GENERATE OUTPUT ${double}/link-inputs CONTENT
  "$<TARGET_OBJECTS:allsum-cuda>;$<TARGET_FILE:allsum_gpu>;$<TARGET_FILE:allsum_net>;$<TARGET_FILE:allsum_config>;$<TARGET_FILE:allsum_proto>;$<TARGET_FILE:allsum>")
add_test(NAME cuda_waits COMMAND python3 ${CMAKE_CURRENT_SOURCE_DIR}/remove_waits.py ${PROJECT_BINARY_DIR})
set_tests_properties(cuda_waits PROPERTIES TIMEOUT 1200 LABELS plain)

# ---- Against the real libraries ----
find_package(CUDAToolkit REQUIRED QUIET)
allsum_program(cuda-check SOURCES empty.cpp LINKS cuda_check_main CUDA::cudart)

find_library(NCCL_LIBRARY nccl HINTS ${NCCL_INCLUDE_DIR}/../lib ${CUDAToolkit_LIBRARY_DIR})
if(NCCL_LIBRARY AND TARGET CUDA::cuda_driver)
  allsum_program(cuda_link_check SOURCES link_check.cpp LINKS allsum_gpu CUDA::cuda_driver ${NCCL_LIBRARY})
else()
  message(STATUS "Leaving out the link against the real NCCL and CUDA driver: one of them was not found")
endif()

add_test(NAME cuda_absent COMMAND ${CMAKE_CURRENT_SOURCE_DIR}/absent_test.sh ${PROJECT_BINARY_DIR})
set_tests_properties(cuda_absent PROPERTIES TIMEOUT 600 LABELS plain
                     ENVIRONMENT "CXX=${CMAKE_CXX_COMPILER};CMAKE=${CMAKE_COMMAND}")
