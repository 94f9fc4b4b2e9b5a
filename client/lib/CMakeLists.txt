allsum_library(allsum_client_core
  SOURCES core/call_meter.cpp core/call_queue.cpp core/capacity_tuner.cpp core/dealer.cpp core/diagnosis.cpp
          core/failure_detector.cpp core/lane.cpp core/liveness.cpp core/membership.cpp core/membership_leaving.cpp
          core/council.cpp core/regrouping.cpp core/settlement.cpp
          core/pace.cpp core/pacer.cpp core/pool_connections.cpp
          core/pool_directory.cpp core/rate_sampler.cpp core/replay_buffer.cpp core/sizing.cpp core/tuning.cpp
          core/weight_tuner.cpp
  LINKS allsum_proto allsum_reduce)

# Apart, so that a test can see the settings that a communicator gets.
allsum_library(allsum_client_config SOURCES runtime/runtime_settings.cpp runtime/log.cpp
  LINKS allsum_channel allsum_host)
target_include_directories(allsum_client_config PUBLIC ../include)

allsum_shared_library(allsum EXPORTS "allsum_*"
  SOURCES api.cpp generations.cpp group.cpp measure.cpp combine/combiner.cpp combine/host_council.cpp
          combine/host_observer.cpp combine/team_council.cpp combine/piece_pipeline.cpp combine/rails.cpp
          combine/team.cpp combine/watch.cpp runtime/communicator.cpp runtime/context.cpp
          runtime/io_thread.cpp runtime/lane_group.cpp runtime/observations.cpp runtime/socket_control_io.cpp
          runtime/usage_meter.cpp
  LINKS allsum_client_config allsum_client_core)
target_include_directories(allsum PUBLIC
  $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/client/include> $<INSTALL_INTERFACE:${CMAKE_INSTALL_INCLUDEDIR}>)
set_target_properties(allsum PROPERTIES VERSION ${PROJECT_VERSION} SOVERSION 0)
# C may pass any int for an enum, and is told so.
set_source_files_properties(api.cpp PROPERTIES COMPILE_OPTIONS -fno-sanitize=enum)
add_library(allsum::allsum ALIAS allsum)
