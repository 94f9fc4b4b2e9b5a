if(NOT TARGET allsum-cuda)
  return()
endif()

# ---- On the fake CUDA. fake_cuda/ has the build tree's layout, so the checks for real GPUs run there too. ----
set(fake_cuda ${PROJECT_BINARY_DIR}/fake_cuda)
file(MAKE_DIRECTORY ${fake_cuda}/bin ${fake_cuda}/lib)
file(CREATE_LINK libcuda.so.1 ${fake_cuda}/lib/libnccl.so.2 SYMBOLIC)
foreach(program allsum allsum-server)
  file(CREATE_LINK ../../bin/${program} ${fake_cuda}/bin/${program} SYMBOLIC)
endforeach()

add_library(fake_cuda SHARED fake_cuda/device.cpp fake_cuda/driver.cpp fake_cuda/memory.cpp fake_cuda/nccl.cpp
                             fake_cuda/runtime.cpp fake_cuda/torch_runtime.cpp)
target_link_libraries(fake_cuda PUBLIC allsum_cuda_headers PRIVATE allsum_reduce Threads::Threads rt)
target_precompile_headers(fake_cuda REUSE_FROM pch_optimised)
set_target_properties(fake_cuda PROPERTIES OUTPUT_NAME cuda SOVERSION 1 UNITY_BUILD OFF LIBRARY_OUTPUT_DIRECTORY ${fake_cuda}/lib)

allsum_library(cuda_checked_call SOURCES checked_call.cpp LINKS allsum-cuda allsum_cuda_headers allsum_test_reference)
# The relay is compiled here, since its library has another class named CheckedCall.
allsum_test(cuda SOURCES ordering_test.cpp results_test.cpp failure_test.cpp elastic_test.cpp world.cpp ../faults/relay.cpp
            LINKS cuda_checked_call fake_cuda)
add_dependencies(cuda_test allsum-server)
allsum_test(cuda_roll_call
  SOURCES roll_call_test.cpp ../../client/cuda/roll_call.cpp ../../client/cuda/topology.cpp LINKS allsum allsum_host)
if(ALLSUM_SANITIZE STREQUAL "thread")
  return()  # each rank below is a process, and ThreadSanitizer sees only one at a time
endif()
allsum_library(cuda_check_main SOURCES ../gpu/cuda_check.cpp LINKS cuda_checked_call)
allsum_program(cuda-check-on-fake-cuda UNOPTIMISED SOURCES ${PROJECT_BINARY_DIR}/empty.cpp LINKS cuda_check_main fake_cuda)
allsum_program(train-cuda-on-fake-cuda UNOPTIMISED SOURCES train_on_fake_cuda.cpp LINKS allsum-cuda fake_cuda)
target_include_directories(train-cuda-on-fake-cuda PRIVATE ${PROJECT_SOURCE_DIR}/client/examples)
foreach(program cuda-check train-cuda)
  set_target_properties(${program}-on-fake-cuda PROPERTIES OUTPUT_NAME ${program} RUNTIME_OUTPUT_DIRECTORY ${fake_cuda}/bin)
endforeach()
add_dependencies(cuda-check-on-fake-cuda allsum-cli)

allsum_command_test(cuda_programs env CHECKED_BUILD=${fake_cuda} LD_LIBRARY_PATH=${fake_cuda}/lib FAKE_CUDA_GPUS=4 RANK_SECONDS=300
                    TIMED_BYTES=8388608 bash ${PROJECT_SOURCE_DIR}/tests/gpu/check-cuda.sh)

if(ALLSUM_SANITIZE)
  return()
endif()

# The PyTorch backend. It has a process of its own, since torch sees the fake GPU for good.
file(GLOB torch_tests CONFIGURE_DEPENDS ${PROJECT_SOURCE_DIR}/tests/python/test_cuda*.py)
allsum_command_test(cuda_torch ${PROJECT_SOURCE_DIR}/scripts/python-env torch pytest --quiet --build=${PROJECT_BINARY_DIR}
                    ${torch_tests})
set_tests_properties(cuda_torch PROPERTIES LABELS torch TIMEOUT 1800)

# A copy of the library in which remove_waits.py can switch off each wait.
set(script ${CMAKE_CURRENT_SOURCE_DIR}/remove_waits.py)
get_target_property(sources allsum-cuda SOURCES)
list(TRANSFORM sources PREPEND ${PROJECT_SOURCE_DIR}/client/cuda/)
add_custom_command(OUTPUT switched.cpp COMMAND python3 ${script} generate switched.cpp ${sources} DEPENDS ${script} ${sources})
allsum_shared_library(cuda_waits UNOPTIMISED EXPORTS allsum_cuda_* SOURCES switched.cpp LINKS allsum_gpu allsum_host rt)
set_target_properties(cuda_waits PROPERTIES LIBRARY_OUTPUT_DIRECTORY ${fake_cuda}/lib)
allsum_command_test(cuda_waits python3 ${script} run ${PROJECT_BINARY_DIR})

# ---- Against the real libraries ----
find_package(CUDAToolkit REQUIRED QUIET)
allsum_program(cuda-check UNOPTIMISED SOURCES ${PROJECT_BINARY_DIR}/empty.cpp LINKS cuda_check_main CUDA::cudart)

find_library(NCCL_LIBRARY nccl HINTS ${NCCL_INCLUDE_DIR}/../lib ${CUDAToolkit_LIBRARY_DIR})
if(NCCL_LIBRARY AND TARGET CUDA::cuda_driver)
  allsum_program(cuda_link_check UNOPTIMISED SOURCES link_check.cpp LINKS allsum_gpu CUDA::cuda_driver ${NCCL_LIBRARY})
else()
  message(STATUS "Leaving out the link against the real NCCL and CUDA driver: one of them was not found")
endif()

allsum_command_test(cuda_absent env CXX=${CMAKE_CXX_COMPILER} CMAKE=${CMAKE_COMMAND}
                    ${CMAKE_CURRENT_SOURCE_DIR}/absent_test.sh ${PROJECT_BINARY_DIR})
