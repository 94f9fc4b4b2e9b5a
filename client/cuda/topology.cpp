#include "client/cuda/topology.hpp"

#include <charconv>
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
    throw Failure(ALLSUM_MISMATCH, "ALLSUM_CUDA_MEMORY and ALLSUM_CUDA_SLICE give rank 0 ", first.slots,
                  " slices of ", first.slice_bytes, " bytes, and rank ", rank, " ", other.slots, " of ",
                  other.slice_bytes);
  }
  if (other.gives_nccl != first.gives_nccl) {
    throw Failure(ALLSUM_MISMATCH, "only one of rank 0 and rank ", rank, " gave an NCCL communicator");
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
      throw Failure(ALLSUM_MISMATCH, "rank ", other, " and rank ", number, " use the same GPU of host ",
                    host_of(peer), ": give each its own GPU, or its own NCCL_HOSTID");
    }
    positions_.push_back({static_cast<int>(node), static_cast<int>(members_[node].size())});
    members_[node].push_back(number);
  }
  for (const std::vector<int>& members : members_) {
    if (members.size() == members_[0].size()) continue;
    throw Failure(ALLSUM_MISMATCH, "nodes must have equal numbers of GPUs, but host ", host_of(ranks[0]),
                  " (with rank 0) has ", local_size(), " and host ", host_of(ranks[members[0]]),
                  " (with rank ", members[0], ") has ", members.size());
  }
}

std::string Topology::with_world_ranks(std::string_view message) const {
  constexpr std::string_view kWord = "rank ";
  std::string result;
  for (size_t at = message.find(kWord); at != std::string_view::npos; at = message.find(kWord)) {
    result += message.substr(0, at + kWord.size());
    message.remove_prefix(at + kWord.size());
    int node = -1;
    const char* end = std::from_chars(message.data(), message.data() + message.size(), node).ptr;
    if (node < 0 || node >= nodes()) continue;
    result += std::to_string(rank_at(node, local_rank()));
    message.remove_prefix(static_cast<size_t>(end - message.data()));
  }
  return result += message;
}

}  // namespace allsum::cuda
