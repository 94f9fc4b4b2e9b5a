#pragma once

#include <allsum/cuda.h>

#include <string>

#include "client/cuda/poll_backoff.hpp"

namespace allsum::cuda {

// The options, completed from the environment. It holds the caller's pointers, so do not keep it.
struct CudaSettings {
  allsum_options network = ALLSUM_OPTIONS_INIT;  // rank and world_size are always set
  std::string job;                               // empty if it has no name
  bool has_pool = false;
  int device = -1;
  ncclComm* users_nccl = nullptr;
  bool nccl_id_is_fixed = false;  // by NCCL_COMM_ID
  std::string host_id;
  size_t slice_bytes = 0;
  size_t slots = 0;  // slices in flight
  Seconds timeout{};
  Seconds join_timeout{};
};

// Pinned memory beside the slots, for the counters that the GPU and the host share.
inline constexpr size_t kCounterBytes = 4096;

CudaSettings read_settings(const allsum_options* options, const allsum_cuda_options* cuda_options);

// Warns, once in a process, if CUDA is set to put all of a GPU's streams in one hardware queue.
void warn_of_one_hardware_queue();

}  // namespace allsum::cuda
