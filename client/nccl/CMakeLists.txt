allsum_shared_library(nccl-net-allsum
  EXPORTS ncclNetPlugin_v* ncclCollNetPlugin_v* ncclTunerPlugin_v*
  SOURCES abi.cpp devices.cpp plugin.cpp collnet/advice.cpp collnet/causes.cpp collnet/decline.cpp
          collnet/group.cpp collnet/narrowing.cpp collnet/race.cpp collnet/tables.cpp collnet/tuner.cpp
          fast_socket/tables.cpp fast_socket/helper_threads.cpp split/notices.cpp
  LINKS allsum allsum_host allsum_nccl_wire ${CMAKE_DL_LIBS})
set_target_properties(nccl-net-allsum PROPERTIES UNITY_BUILD OFF)  # the tables' functions share NCCL's names

# Everything that reads another node's bytes or a user's text, so that tests can link it without the helper threads.
allsum_library(allsum_nccl_wire
  SOURCES listener.cpp report.cpp collnet/channels.cpp collnet/pool_settings.cpp collnet/vote.cpp
          fast_socket/striper.cpp fast_socket/exit_flush.cpp fast_socket/net_comm.cpp fast_socket/receiver.cpp
          fast_socket/stripe_writer.cpp fast_socket/sender.cpp
  LINKS allsum_net)
# Their tests link these alone.
set_source_files_properties(report.cpp collnet/channels.cpp collnet/pool_settings.cpp fast_socket/striper.cpp
                            PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)

# This is preloaded into every process of a job. So it brings in no libstdc++, which would take the place of a
# newer one that the program has, and no sanitizer's runtime.
allsum_shared_library(nccl-split-allsum
  EXPORTS ncclComm* ncclGroup* allsum_nccl_split_notices
  SOURCES split/interpose.cpp split/real_nccl.cpp split/remake.cpp
  LINKS Threads::Threads ${CMAKE_DL_LIBS})
set_target_properties(nccl-split-allsum PROPERTIES DISABLE_PRECOMPILE_HEADERS ON)
target_compile_options(nccl-split-allsum PRIVATE -fno-sanitize=all)
target_link_options(nccl-split-allsum PRIVATE -fno-sanitize=all -static-libstdc++ LINKER:--gc-sections,--as-needed)
add_dependencies(nccl-net-allsum nccl-split-allsum)

install(TARGETS nccl-net-allsum nccl-split-allsum LIBRARY)
