find_package(Boost 1.81 CONFIG REQUIRED COMPONENTS context fiber)
find_package(fmt REQUIRED)
find_package(spdlog REQUIRED)
find_package(CLI11 REQUIRED)

allsum_library(allsum_server_core
  SOURCES core/budget.cpp core/combine.cpp core/job_stats.cpp core/job.cpp core/lane.cpp core/lane_stats.cpp
          core/http_pages.cpp core/metrics.cpp core/registry.cpp
  LINKS allsum_proto allsum_reduce)
target_link_libraries(allsum_server_core PRIVATE fmt::fmt)

allsum_library(allsum_server_runtime
  SOURCES runtime/control_thread.cpp runtime/acceptor.cpp runtime/event_loop.cpp runtime/http.cpp
          runtime/lane_thread.cpp runtime/log.cpp runtime/snapshot.cpp
  LINKS allsum_server_core allsum_channel allsum_cluster)
target_link_libraries(allsum_server_runtime PRIVATE Boost::context Boost::fiber spdlog::spdlog)
target_compile_definitions(allsum_server_runtime PRIVATE BOOST_ASIO_NO_DEPRECATED)
if(ALLSUM_SANITIZE STREQUAL "thread" AND CMAKE_CXX_COMPILER_ID STREQUAL "GNU")
  # ThreadSanitizer is not told of fiber switches, so its record of call stacks would grow without end.
  target_compile_options(allsum_server_runtime PRIVATE --param=tsan-instrument-func-entry-exit=0)
endif()

allsum_program(allsum-server UNOPTIMISED SOURCES main.cpp LINKS allsum_server_runtime CLI11::CLI11)
