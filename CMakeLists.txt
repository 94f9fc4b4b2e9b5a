cmake_minimum_required(VERSION 3.22)
project(allsum VERSION 0.2.0 LANGUAGES C CXX
        DESCRIPTION "All-reduce through a pool of CPU reducers")

option(BUILD_TESTING "Build the tests and benchmarks" ON)
option(ALLSUM_STRICT_BUILD "Treat warnings as errors, and a test that cannot run here as a failure" OFF)

include(GNUInstallDirs)
include(cmake/Compiler.cmake)
include(cmake/Targets.cmake)

find_package(Threads REQUIRED)
find_package(OpenSSL 3.0 REQUIRED)

add_subdirectory(proto)
add_subdirectory(common)
add_subdirectory(server)
add_subdirectory(client)
include(cmake/Install.cmake)
if(NOT SKBUILD)
  include(cmake/Package.cmake)
endif()

if(BUILD_TESTING)
  enable_testing()
  add_subdirectory(tests)
  add_subdirectory(benchmarks)
endif()
