# This folder also builds by itself, against an install: cmake -S . -B build -DCMAKE_PREFIX_PATH=PREFIX
cmake_minimum_required(VERSION 3.22)
if(NOT TARGET allsum::allsum)
  project(allsum-examples LANGUAGES CXX)
  find_package(allsum REQUIRED)
endif()

add_executable(train train.cpp)
target_link_libraries(train PRIVATE allsum::allsum)
target_compile_features(train PRIVATE cxx_std_17)
