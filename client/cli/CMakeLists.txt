find_package(CLI11 REQUIRED)
find_package(nlohmann_json 3 REQUIRED)

# Apart, so that a fuzz target can link it.
allsum_library(allsum_status_report UNOPTIMISED SOURCES status/json.cpp status/summary.cpp status/text.cpp
               LINKS allsum_net nlohmann_json::nlohmann_json)

# The part of `allsum bench` that runs while the clock does.
allsum_library(allsum_bench_timed SOURCES bench/host_backend.cpp bench/measure.cpp bench/pattern.cpp LINKS allsum allsum_net)

allsum_library(allsum_commands UNOPTIMISED
  SOURCES command.cpp output.cpp
          bench/bench.cpp bench/generator.cpp bench/json_report.cpp bench/options.cpp bench/charts.cpp
          bench/replay.cpp bench/summary.cpp bench/table.cpp
          input/models.cpp input/names.cpp input/quantity.cpp input/csv.cpp report/html_report.cpp
          plan/calibration.cpp plan/command.cpp plan/job_files.cpp plan/json.cpp plan/machines.cpp plan/model.cpp
          plan/charts.cpp plan/plan.cpp plan/text.cpp
          status/query.cpp status/status.cpp
  LINKS allsum_bench_timed allsum_launch allsum_status_report)
target_link_libraries(allsum_bench_timed PUBLIC allsum_commands)
add_subdirectory(launch)

# Neither library links CUDA's, so the command starts on a machine without them.
if(TARGET allsum-cuda)
  target_sources(allsum_bench_timed PRIVATE bench/cuda_backend.cpp)
  target_link_libraries(allsum_bench_timed PRIVATE allsum-cuda allsum_gpu)
else()
  target_sources(allsum_bench_timed PRIVATE bench/no_cuda_backend.cpp)
endif()

allsum_program(allsum-cli UNOPTIMISED SOURCES main.cpp LINKS allsum_commands CLI11::CLI11)
set_target_properties(allsum-cli PROPERTIES OUTPUT_NAME allsum)
add_dependencies(allsum-cli allsum-server)

# Makes each file a string literal that sources get by #include "FILE.inc".
foreach(file client/cli/plan/machine-types.csv deploy/kubernetes/job.yaml deploy/kubernetes/pool.yaml
             deploy/vertex/job.yaml)
  file(READ ${PROJECT_SOURCE_DIR}/${file} text)
  file(CONFIGURE OUTPUT embedded/${file}.inc CONTENT "R\"embedded(@text@)embedded\"\n" @ONLY)
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${PROJECT_SOURCE_DIR}/${file})
endforeach()
target_include_directories(allsum_commands PRIVATE ${CMAKE_CURRENT_BINARY_DIR}/embedded)
