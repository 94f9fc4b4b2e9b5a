# Only the headers are needed to build: the driver and NCCL are loaded at run time.
option(ALLSUM_CUDA "Build liballsum-cuda if the CUDA Toolkit and NCCL are found" ON)
if(NOT ALLSUM_CUDA)
  set(reason "ALLSUM_CUDA is off")
else()
  find_package(CUDAToolkit 12 QUIET)
  if(NOT CUDAToolkit_FOUND)
    set(reason "no CUDA Toolkit 12 or later was found (set CUDAToolkit_ROOT)")
  else()
    find_path(NCCL_INCLUDE_DIR nccl.h HINTS ${NCCL_ROOT} ENV NCCL_ROOT ${CUDAToolkit_INCLUDE_DIRS} PATH_SUFFIXES include)
    if(NCCL_INCLUDE_DIR)
      file(STRINGS ${NCCL_INCLUDE_DIR}/nccl.h declares_split REGEX "ncclCommSplit")
    endif()
    if(NOT declares_split)
      set(reason "no nccl.h of NCCL 2.18 or later was found (set NCCL_ROOT)")
    endif()
  endif()
endif()
if(DEFINED reason AND ALLSUM_STRICT_BUILD)
  message(FATAL_ERROR "A strict build leaves out no test, but ${reason}")
elseif(DEFINED reason)
  message(STATUS "Leaving out liballsum-cuda, `allsum bench --cuda`, the GPU example and their tests: ${reason}")
  return()
endif()
message(STATUS "Building liballsum-cuda with the headers of CUDA ${CUDAToolkit_VERSION} and ${NCCL_INCLUDE_DIR}/nccl.h")

add_library(allsum_cuda_headers INTERFACE)
target_include_directories(allsum_cuda_headers SYSTEM INTERFACE ${CUDAToolkit_INCLUDE_DIRS} ${NCCL_INCLUDE_DIR})

# Separate from the shared library, since `allsum bench --cuda` links it too.
allsum_library(allsum_gpu SOURCES gpu.cpp libraries.cpp LINKS allsum allsum_cuda_headers allsum_proto ${CMAKE_DL_LIBS})

allsum_shared_library(allsum-cuda
  EXPORTS allsum_cuda_*
  SOURCES api.cpp bootstrap.cpp call.cpp communicator.cpp generations.cpp node_nccl.cpp node_shared_state.cpp pipeline.cpp
          proxy_thread.cpp roll_call.cpp settings.cpp slices.cpp topology.cpp world.cpp
  LINKS $<BUILD_INTERFACE:allsum_gpu> $<BUILD_INTERFACE:allsum_host> rt)
target_link_libraries(allsum-cuda PUBLIC allsum)
set_target_properties(allsum-cuda PROPERTIES VERSION ${PROJECT_VERSION} SOVERSION 0 EXPORT_NAME cuda)
add_library(allsum::cuda ALIAS allsum-cuda)

install(TARGETS allsum-cuda EXPORT allsum-targets)
install(FILES ../include/allsum/cuda.h DESTINATION ${CMAKE_INSTALL_INCLUDEDIR}/allsum)
configure_file(allsum-cuda.pc.in allsum-cuda.pc @ONLY)
install(FILES ${CMAKE_CURRENT_BINARY_DIR}/allsum-cuda.pc DESTINATION ${CMAKE_INSTALL_LIBDIR}/pkgconfig)
