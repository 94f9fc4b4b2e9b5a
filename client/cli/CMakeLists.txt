find_package(CLI11 REQUIRED)
find_package(nlohmann_json 3 REQUIRED)

# Apart, so that a fuzz target can link it.
allsum_library(allsum_status_report SOURCES status/json.cpp status/summary.cpp status/text.cpp
               LINKS allsum_net nlohmann_json::nlohmann_json)

allsum_library(allsum_commands
  SOURCES command.cpp run.cpp
          launch/children.cpp launch/colocate.cpp launch/launch.cpp launch/nccl.cpp launch/replica.cpp
          launch/supervisor.cpp
          status/inquire.cpp status/status.cpp
          bench/bench.cpp bench/host_backend.cpp bench/json_report.cpp bench/measure.cpp bench/options.cpp
          bench/pattern.cpp bench/table.cpp
  LINKS allsum allsum_cluster allsum_dial allsum_net allsum_status_report nlohmann_json::nlohmann_json ${CMAKE_DL_LIBS})

# Neither library links CUDA's, so the command starts on a machine without them.
if(TARGET allsum-cuda)
  target_sources(allsum_commands PRIVATE bench/cuda_backend.cpp)
  target_link_libraries(allsum_commands PRIVATE allsum-cuda allsum_gpu)
else()
  target_sources(allsum_commands PRIVATE bench/no_cuda_backend.cpp)
endif()

allsum_program(allsum-cli SOURCES main.cpp LINKS allsum_commands CLI11::CLI11)
set_target_properties(allsum-cli PROPERTIES OUTPUT_NAME allsum)
add_dependencies(allsum-cli allsum-server)

# These run once, and optimising their libraries' templates takes longer than the rest of the build.
set_source_files_properties(main.cpp bench/json_report.cpp status/json.cpp PROPERTIES COMPILE_OPTIONS -O0)

# The planner, and the parts of bench that are not timed. They are built for a short compile.
set(planning_sources
  output.cpp bench/generator.cpp bench/pictures.cpp bench/replay.cpp bench/summary.cpp
  input/models.cpp input/names.cpp input/quantity.cpp input/sheet.cpp page/page.cpp
  plan/calibration.cpp plan/command.cpp plan/job_files.cpp plan/json.cpp plan/machines.cpp plan/model.cpp
  plan/pictures.cpp plan/plan.cpp plan/text.cpp)
target_sources(allsum_commands PRIVATE ${planning_sources})
set_source_files_properties(${planning_sources} PROPERTIES COMPILE_OPTIONS -O0)

# Makes each file a string literal that sources get by #include "FILE.inc".
foreach(file client/cli/plan/machine-types.csv deploy/kubernetes/job.yaml deploy/kubernetes/pool.yaml
             deploy/vertex/job.yaml)
  file(READ ${PROJECT_SOURCE_DIR}/${file} text)
  file(CONFIGURE OUTPUT embedded/${file}.inc CONTENT "R\"embedded(@text@)embedded\"\n" @ONLY)
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${PROJECT_SOURCE_DIR}/${file})
endforeach()
target_include_directories(allsum_commands PRIVATE ${CMAKE_CURRENT_BINARY_DIR}/embedded)
