allsum_shared_library(nccl-net-allsum
  EXPORTS ncclNetPlugin_v* ncclCollNetPlugin_v* ncclTunerPlugin_v*
  SOURCES abi.cpp devices.cpp plugin.cpp settings.cpp collnet/group.cpp collnet/tables.cpp collnet/tuner.cpp
          fast_socket/tables.cpp fast_socket/workers.cpp
  LINKS allsum allsum_nccl_wire)
install(TARGETS nccl-net-allsum LIBRARY)

# All that reads another node's bytes. Apart, so that a fuzz target can run it without the worker threads.
allsum_library(allsum_nccl_wire
  SOURCES handshake.cpp report.cpp collnet/vote.cpp
          fast_socket/connection.cpp fast_socket/receiver.cpp fast_socket/send_lane.cpp fast_socket/sender.cpp
  LINKS allsum_nccl_balancer)

# Apart, so that a test can run it against simulated flows.
allsum_library(allsum_nccl_balancer SOURCES fast_socket/balancer.cpp LINKS allsum_net)
