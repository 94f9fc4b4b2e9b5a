// Cuts a call among several nodes into slices. Every rank gets the same number of them.
#pragma once

#include <functional>
#include <vector>

#include "client/cuda/call.hpp"
#include "client/cuda/topology.hpp"

namespace allsum::cuda {

// What this GPU's rail does for a slice, in place in a slot of pinned memory.
struct RailTransfer {
  Kind kind = Kind::kAllReduce;  // or reduce, or broadcast
  size_t count = 0;              // 0 if other rails carry the slice
  Op op = Op::kSum;
  int root_node = 0;
  int divisor = 1;  // for the result, in an average of integers
};

// The stages in their order. An empty list or a null address leaves one out.
struct Slice {
  std::vector<GpuCall> before;  // NCCL, with seats as roots
  CUdeviceptr from = 0;
  RailTransfer transfer;
  CUdeviceptr to = 0;
  std::vector<GpuCall> after;
};

// GPU memory of one slice's size that the slice with this index in the call may use.
using ScratchFor = std::function<CUdeviceptr(size_t index)>;

// Never empty, so that even a call of no elements is compared among the ranks.
std::vector<Slice> cut_into_slices(const GpuCall& call, const Topology& topology, size_t slice_bytes,
                                   const ScratchFor& scratch);

}  // namespace allsum::cuda
