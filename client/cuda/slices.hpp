// Cuts a call that spans several nodes into slices. Every rank gets the same number of slices.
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
  int divisor = 1;  // applied on the host, for an average of integers
  proto::Wire wire = proto::Wire::kExact;
};

// A slice's stages, in order. An empty list or a null address skips that stage.
struct Slice {
  std::vector<GpuCall> before;  // NCCL calls, whose roots are local ranks
  CUdeviceptr from = 0;
  RailTransfer transfer;
  CUdeviceptr to = 0;
  std::vector<GpuCall> after;
};

// Returns the GPU scratch memory, of one slice's size, for the call's slice with this index.
using ScratchFor = std::function<CUdeviceptr(size_t index)>;

// Returns at least one slice, so that the ranks compare even a call of no elements.
std::vector<Slice> cut_into_slices(const GpuCall& call, const Topology& topology, size_t slice_bytes,
                                   const ScratchFor& scratch);

}  // namespace allsum::cuda
