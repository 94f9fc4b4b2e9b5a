#include "client/cuda/topology.hpp"

#include <algorithm>
#include <cstring>

#include "client/cuda/failure.hpp"

namespace allsum::cuda {
namespace {

void check_settings(const PeerInfo& first, const PeerInfo& other, int rank) {
  if (other.slice_bytes != first.slice_bytes || other.slots != first.slots) {
    throw GpuFailure(ALLSUM_MISMATCH, "ALLSUM_CUDA_MEMORY and ALLSUM_CUDA_SLICE give rank 0 ", first.slots,
                     " slices of ", first.slice_bytes, " bytes, and rank ", rank, " ", other.slots, " of ",
                     other.slice_bytes)
        .blaming({0, rank});
  }
  if (other.gives_nccl != first.gives_nccl) {
    throw GpuFailure(ALLSUM_MISMATCH, "only one of rank 0 and rank ", rank, " gave an NCCL communicator")
        .blaming({0, rank});
  }
}

std::vector<uint64_t> host_ids(std::span<const PeerInfo> ranks) {
  std::vector<uint64_t> ids(ranks.size());
  std::ranges::transform(ranks, ids.begin(), &PeerInfo::host);
  return ids;
}

}  // namespace

std::string host_of(const PeerInfo& rank) {
  return quote({rank.host_name.data(), strnlen(rank.host_name.data(), rank.host_name.size())});
}

Topology::Topology(std::span<const PeerInfo> ranks, int rank)
    : rank_(rank), map_(host_ids(ranks)), rail_(map_.rail(static_cast<size_t>(local_rank()))) {
  for (int number = 0; number < world_size(); ++number) {
    const PeerInfo& peer = ranks[number];
    check_settings(ranks[0], peer, number);
    for (const int other : map_.ranks_on(position_of(number).host)) {
      if (other >= number || ranks[other].gpu != peer.gpu) continue;
      throw GpuFailure(ALLSUM_MISMATCH, "rank ", other, " and rank ", number, " use the same GPU of host ",
                       host_of(peer), ": give each its own GPU, or its own NCCL_HOSTID")
          .blaming({other, number});
    }
  }
  for (int node = 0; node < nodes(); ++node) {
    const std::vector<int>& members = map_.ranks_on(node);
    if (std::ssize(members) == local_size()) continue;
    throw GpuFailure(ALLSUM_MISMATCH, "nodes must have equal numbers of GPUs, but host ", host_of(ranks[0]),
                     " (with rank 0) has ", local_size(), " and host ", host_of(ranks[members[0]]),
                     " (with rank ", members[0], ") has ", members.size())
        .blaming({0, members[0]});
  }
}

}  // namespace allsum::cuda
