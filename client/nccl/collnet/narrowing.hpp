// Which of NCCL's calls take a narrow wire. The plugin never sees the user's all-reduce, only slices of it:
// a chunk from each of up to eight channels, padded with stale bytes.
#pragma once

#include <span>

#include "client/nccl/collnet/member.hpp"
#include "proto/wire.hpp"

namespace allsum::nccl {

// The longest slice that an all-reduce under 64 KiB can become, and those must stay exact. NCCL sizes the
// chunks by each call alone, even in a group, and gives such a call at most 32 KiB a channel unless it fills
// them. The Adviser's chunks are no larger. This is derived from the source of NCCL 2.19.1 to 2.30.7.
constexpr size_t kMostSmallSliceBytes = 8 * (32 << 10);

// This process has NCCL 2.30 or later, where a tuner may set any chunk size.
void note_tunable_chunks();
// Whether that may be a tuner other than the plugin's, for which kMostSmallSliceBytes need not hold.
bool may_have_foreign_chunks();

// The wire of a group's long slices, the same on all members. Warns if it is not the one in ALLSUM_WIRE.
proto::Wire wire_of_group(std::span<const MemberHandle> members);

// It depends only on what all members are given, since they must choose alike.
constexpr proto::Wire wire_of_slice(proto::Wire of_group, size_t count, proto::Dtype dtype, proto::Op op) {
  const bool is_of_long_call = count * size_of(dtype) > kMostSmallSliceBytes;
  return is_of_long_call && carries(of_group, proto::Kind::kAllReduce, dtype, op) ? of_group
                                                                                  : proto::Wire::kExact;
}

}  // namespace allsum::nccl
