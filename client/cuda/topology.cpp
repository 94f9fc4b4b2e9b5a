#include "client/cuda/topology.hpp"

#include <cstring>
#include <map>

#include "client/cuda/failure.hpp"

namespace allsum::cuda {
namespace {

std::string host_of(const PeerInfo& rank) {
  return quote({rank.host_name.data(), strnlen(rank.host_name.data(), rank.host_name.size())});
}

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

}  // namespace

Topology::Topology(std::span<const PeerInfo> ranks, int rank) : rank_(rank) {
  std::map<uint64_t, size_t> node_of_host;
  for (const PeerInfo& peer : ranks) {
    const int number = world_size();
    check_settings(ranks[0], peer, number);
    const size_t node = node_of_host.try_emplace(peer.host, members_.size()).first->second;
    if (node == members_.size()) members_.emplace_back();
    for (const int other : members_[node]) {
      if (ranks[other].gpu != peer.gpu) continue;
      throw GpuFailure(ALLSUM_MISMATCH, "rank ", other, " and rank ", number, " use the same GPU of host ",
                       host_of(peer), ": give each its own GPU, or its own NCCL_HOSTID")
          .blaming({other, number});
    }
    positions_.push_back({static_cast<int>(node), static_cast<int>(members_[node].size())});
    members_[node].push_back(number);
  }
  for (const std::vector<int>& members : members_) {
    if (members.size() == members_[0].size()) continue;
    throw GpuFailure(ALLSUM_MISMATCH, "nodes must have equal numbers of GPUs, but host ", host_of(ranks[0]),
                     " (with rank 0) has ", local_size(), " and host ", host_of(ranks[members[0]]),
                     " (with rank ", members[0], ") has ", members.size())
        .blaming({0, members[0]});
  }
  for (const std::vector<int>& members : members_) rail_.push_back(members[local_rank()]);
}

}  // namespace allsum::cuda
