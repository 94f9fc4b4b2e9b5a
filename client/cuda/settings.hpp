#pragma once

#include <allsum/cuda.h>

#include <memory>
#include <string>
#include <vector>

#include "client/cuda/poll_backoff.hpp"
#include "proto/wire.hpp"

namespace allsum::cuda {

// The options, completed from the environment. It holds the caller's pointers: see for_later_generations().
struct CudaSettings {
  allsum_options network = ALLSUM_OPTIONS_INIT;  // rank and world_size are always set
  std::string job;                               // empty if it has no name
  bool has_pool = false;
  int device = -1;
  ncclComm* users_nccl = nullptr;
  bool nccl_id_is_fixed = false;  // by NCCL_COMM_ID
  std::string host_id;
  proto::Wire wire = proto::Wire::kExact;
  size_t slice_bytes = 0;
  size_t slots = 0;  // slices in flight
  Seconds timeout{};
  Seconds join_timeout{};
  Seconds silence{};
  std::vector<std::shared_ptr<const std::string>> texts;  // what `network` points to, if not the caller's
};

// Pinned memory beside the slots, for the counters that the GPU and the host share.
inline constexpr size_t kCounterBytes = 4096;

// A joiner's rank and world size are its place in its node.
CudaSettings read_settings(const allsum_options* options, const allsum_cuda_options* cuda_options,
                           bool is_joiner = false);

// A copy with none of the caller's pointers. The user's NCCL communicator is left out too, since a split
// needs all of its ranks.
CudaSettings for_later_generations(CudaSettings settings, int device);

// Warns, once in a process, if CUDA is set to put all of a GPU's streams in one hardware queue.
void warn_of_one_hardware_queue();

}  // namespace allsum::cuda
