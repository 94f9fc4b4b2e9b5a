find_package(CLI11 REQUIRED)
find_package(fmt 9 REQUIRED)
find_package(nlohmann_json 3 REQUIRED)
find_path(CSV_INCLUDE_DIR csv.h REQUIRED)
find_library(CSV_LIBRARY NAMES libcsv.a csv REQUIRED)
find_path(RAPIDJSON_INCLUDE_DIR rapidjson/encodedstream.h REQUIRED) # only for its decoder of UTF-8 and UTF-16

add_subdirectory(status)

# The part of `allsum bench` that runs while calls are timed, and so is optimised.
allsum_library(allsum_bench_timed SOURCES bench/host_backend.cpp bench/measure.cpp bench/pattern.cpp LINKS allsum allsum_net)

allsum_library(allsum_commands UNOPTIMISED
  SOURCES command.cpp json.cpp report/chart.cpp report/display.cpp report/html_report.cpp
          bench/bench.cpp bench/charts.cpp bench/generator.cpp bench/options.cpp bench/replay.cpp
          bench/text.cpp bench/traffic.cpp input/csv.cpp input/models.cpp input/names.cpp input/quantity.cpp input/text_file.cpp
          plan/advice.cpp plan/calibration.cpp plan/charts.cpp plan/command.cpp plan/job_files.cpp plan/machines.cpp plan/estimate.cpp
          plan/plan.cpp plan/text.cpp status/query.cpp status/status.cpp
  LINKS allsum_bench_timed allsum_launch allsum_status_report ${CSV_LIBRARY})
target_include_directories(allsum_commands SYSTEM PRIVATE ${CSV_INCLUDE_DIR} ${RAPIDJSON_INCLUDE_DIR})
target_link_libraries(allsum_bench_timed PUBLIC allsum_commands)
add_subdirectory(launch)

# These two load the CUDA driver and NCCL at run time, so the command still starts on a machine without them.
if(TARGET allsum-cuda)
  target_sources(allsum_bench_timed PRIVATE bench/cuda_backend.cpp)
  target_link_libraries(allsum_bench_timed PRIVATE allsum-cuda allsum_gpu)
else()
  target_sources(allsum_bench_timed PRIVATE bench/no_cuda_backend.cpp)
endif()

allsum_program(allsum-cli UNOPTIMISED SOURCES main.cpp LINKS allsum_commands CLI11::CLI11)
set_target_properties(allsum-cli PROPERTIES OUTPUT_NAME allsum)
add_dependencies(allsum-cli allsum-server)

# Turns each of these files into a string literal, which a source gets by #include "FILE.inc".
foreach(file client/cli/plan/machine-types.csv deploy/kubernetes/job.yaml deploy/kubernetes/pool.yaml
             deploy/slurm/job.sbatch deploy/vertex/job.yaml)
  file(READ ${PROJECT_SOURCE_DIR}/${file} text)
  file(CONFIGURE OUTPUT embedded/${file}.inc CONTENT "R\"embedded(@text@)embedded\"\n" @ONLY)
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${PROJECT_SOURCE_DIR}/${file})
endforeach()
target_include_directories(allsum_commands PRIVATE ${CMAKE_CURRENT_BINARY_DIR}/embedded)
