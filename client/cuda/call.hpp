#pragma once

#include <cuda.h>

#include <array>
#include <cstdint>
#include <string>

#include "proto/wire.hpp"

namespace allsum::cuda {

using proto::Dtype;
using proto::Kind;
using proto::Op;

// A collective on GPU buffers: the user's, or one of the NCCL steps that it is cut into.
struct GpuCall {
  Kind kind = Kind::kAllReduce;
  CUdeviceptr send = 0;
  CUdeviceptr recv = 0;
  size_t count = 0;
  Dtype dtype = Dtype::kUint8;
  Op op = Op::kSum;
  int root = 0;
  proto::Wire wire = proto::Wire::kExact;  // between nodes
};

// Throws a GpuFailure for a bad count, root or buffer.
void validate(const GpuCall& call, int rank, int world_size);

// The part of a call that all ranks must agree on.
struct Signature {
  uint64_t count = 0;
  uint64_t form = 0;  // kind, type, operator, wire and root

  bool operator==(const Signature&) const = default;
};

Signature signature_of(const GpuCall& call);
std::string describe(const Signature& signature);  // "all-reduce (float32, sum) of 5 elements"

// A signature and a rank, packed so that an all-reduce with max shows whether two ranks differ, and which.
// The reducers compare only single slices, so they cannot tell a call of four slices from one of five.
using PackedSignature = std::array<int64_t, 4>;
PackedSignature pack(const Signature& signature, int rank);
// Throws a GpuFailure if the ranks disagree on the call with this number.
void check_agreement(const PackedSignature& maximum, uint64_t call);
[[noreturn]] void throw_mismatch(uint64_t call, int rank, const std::string& has, int other,
                                 const std::string& other_has);

}  // namespace allsum::cuda
