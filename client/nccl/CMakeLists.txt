allsum_shared_library(nccl-net-allsum
  EXPORTS ncclNetPlugin_v* ncclCollNetPlugin_v* ncclTunerPlugin_v*
  SOURCES abi.cpp devices.cpp plugin.cpp collnet/group.cpp collnet/tables.cpp collnet/tuner.cpp
          fast_socket/tables.cpp fast_socket/helper_threads.cpp
  LINKS allsum allsum_nccl_wire)
set_target_properties(nccl-net-allsum PROPERTIES UNITY_BUILD OFF)  # the tables' functions share NCCL's names
install(TARGETS nccl-net-allsum LIBRARY)

# Everything that reads another node's bytes, so that tests can link it without the helper threads.
allsum_library(allsum_nccl_wire
  SOURCES listener.cpp report.cpp collnet/vote.cpp fast_socket/striper.cpp
          fast_socket/net_comm.cpp fast_socket/receiver.cpp fast_socket/stripe_writer.cpp fast_socket/sender.cpp
  LINKS allsum_net)
set_source_files_properties(fast_socket/striper.cpp PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)  # its test links it alone
