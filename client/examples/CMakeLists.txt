# This folder also builds by itself, against an install: cmake -S . -B build -DCMAKE_PREFIX_PATH=PREFIX
cmake_minimum_required(VERSION 3.22)
if(NOT TARGET allsum::allsum)
  project(allsum-examples LANGUAGES CXX)
  find_package(allsum REQUIRED)
endif()

add_executable(train train.cpp)
target_link_libraries(train PRIVATE allsum::allsum)
target_compile_features(train PRIVATE cxx_std_17)

if(TARGET allsum::cuda AND NOT ALLSUM_SANITIZE)
  find_package(CUDAToolkit 12 QUIET)
  if(NOT CUDAToolkit_NVCC_EXECUTABLE)
    message(STATUS "Leaving out the GPU example: nvcc was not found (set CUDAToolkit_ROOT)")
    return()
  endif()
  # Calling nvcc for one file costs less than enabling CUDA as a language would in every configuration.
  set(includes $<TARGET_PROPERTY:allsum::allsum,INTERFACE_INCLUDE_DIRECTORIES>)
  add_custom_command(OUTPUT train_cuda.o DEPENDS train_cuda.cu DEPFILE train_cuda.d COMMAND_EXPAND_LISTS VERBATIM
    COMMAND ${CUDAToolkit_NVCC_EXECUTABLE} -std=c++17 -arch=sm_75 -Xcompiler=-fPIC "-I$<JOIN:${includes},;-I>"
            -MD -MF train_cuda.d -c ${CMAKE_CURRENT_SOURCE_DIR}/train_cuda.cu -o train_cuda.o)
  add_executable(train-cuda train_cuda.o)
  target_link_libraries(train-cuda PRIVATE allsum::cuda CUDA::cudart)
  set_target_properties(train-cuda PROPERTIES LINKER_LANGUAGE CXX)
  # nvcc refuses a host compiler that is newer than itself, which must not stop an install.
  if(PROJECT_NAME STREQUAL "allsum" AND NOT BUILD_TESTING)
    set_target_properties(train-cuda PROPERTIES EXCLUDE_FROM_ALL ON)
  endif()
endif()
