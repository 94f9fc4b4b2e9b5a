# The driver takes only declarations from the plugin's sources, and reaches its code through dlopen.
allsum_library(allsum_fake_nccl SOURCES driver/fake_nccl.cpp LINKS allsum_net ${CMAKE_DL_LIBS})
add_dependencies(allsum_fake_nccl nccl-net-allsum)
allsum_library(allsum_nccl_driver SOURCES driver/algorithms.cpp driver/comms.cpp driver/bootstrap.cpp LINKS allsum_fake_nccl)

allsum_program(nccl-driver
  SOURCES driver/collnet_scenarios.cpp driver/socket_faults.cpp driver/net_scenarios.cpp driver/planner_scenarios.cpp
  LINKS allsum_nccl_driver allsum_test_reference)
# So that the plugin finds socket_faults.cpp's functions before libc's.
set_target_properties(nccl-driver PROPERTIES ENABLE_EXPORTS ON)

allsum_test(nccl SOURCES striper_test.cpp collnet_test.cpp net_test.cpp run_test.cpp tuner_test.cpp
            LINKS allsum_nccl_wire allsum_fake_nccl)
target_compile_definitions(nccl_test PRIVATE ALLSUM_CMAKE="${CMAKE_COMMAND}" ALLSUM_LIBDIR="${CMAKE_INSTALL_LIBDIR}")
add_dependencies(nccl_test nccl-driver allsum-cli)

if(ALLSUM_SANITIZE)
  return()
endif()

# Calls to its own NCCL functions must go through the loader, as they would between two libraries.
allsum_shared_library(nccl-split-program UNOPTIMISED EXPORTS nccl* run_split
                      SOURCES split/fake_comms.cpp split/program.cpp LINKS allsum_nccl_driver)

# The unmodified NCCL program that scripts/gpu-check runs. NCCL's wheel has no libnccl.so.
find_package(CUDAToolkit QUIET)
find_path(NCCL_INCLUDE_DIR nccl.h HINTS ${NCCL_ROOT} ENV NCCL_ROOT ${CUDAToolkit_INCLUDE_DIRS} PATH_SUFFIXES include)
find_library(NCCL_LIBRARY NAMES nccl libnccl.so.2 HINTS ${NCCL_ROOT} ENV NCCL_ROOT ${CUDAToolkit_LIBRARY_DIR} PATH_SUFFIXES lib)
if(TARGET CUDA::cudart AND NCCL_INCLUDE_DIR AND NCCL_LIBRARY)
  allsum_program(nccl-allreduce UNOPTIMISED SOURCES ../gpu/nccl_allreduce.cpp LINKS CUDA::cudart ${NCCL_LIBRARY})
  target_include_directories(nccl-allreduce SYSTEM PRIVATE ${NCCL_INCLUDE_DIR})
endif()
