#include "client/cuda/roll_call.hpp"

#include <algorithm>
#include <vector>

namespace allsum::cuda {
namespace {

// A joiner is no part of a member's node, even on the same host.
bool share_node(const Candidate& one, const Candidate& other) {
  return one.peer.host == other.peer.host && one.is_member() == other.is_member();
}

int64_t node_size(std::span<const Candidate> all, const Candidate& of) {
  return std::ranges::count_if(all, [&](const Candidate& other) { return share_node(of, other); });
}

// Rails time out apart from the world, so one may have settled without a node that has come back since. That
// node may hold an all-reduce which has failed on the others.
bool was_settled_without(std::span<const Candidate> all, const Candidate& one) {
  std::vector<int64_t> node;
  uint64_t good_calls = 0;
  for (const Candidate& other : all) {
    if (!share_node(one, other)) continue;
    node.push_back(other.rank);
    good_calls = std::max(good_calls, other.good_calls);
  }
  return std::ranges::any_of(all, [&](const Candidate& other) {
    return other.good_calls < good_calls && std::ranges::count(node, other.blamed) > 0;
  });
}

bool stays(std::span<const Candidate> all, const Candidate& one) {
  return one.is_member() && node_size(all, one) == one.local_size && !was_settled_without(all, one);
}

std::optional<GpuFailure> objection_to_joiner(std::span<const Candidate> all, const Candidate& joiner) {
  if (std::ranges::none_of(all, [&](const Candidate& one) { return stays(all, one); }))
    return GpuFailure(ALLSUM_PEER_LOST, "the job lost its last node while it took this one in");
  const Candidate& member = all.front();
  const std::string host = host_of(joiner.peer);
  if (node_size(all, joiner) != member.local_size) {
    if (node_size(all, joiner) < member.local_size && joiner.party_size == member.local_size)
      return GpuFailure(ALLSUM_PEER_LOST, "host ", host, " has only ", node_size(all, joiner), " of the ",
                        joiner.party_size, " ranks that asked to join");
    return GpuFailure(ALLSUM_MISMATCH, "nodes must have equal numbers of GPUs, but the job's have ",
                      member.local_size, " and host ", host, " joins with ", node_size(all, joiner));
  }
  std::vector<std::array<char, 16>> gpus;
  for (const Candidate& other : all) {
    const PeerInfo& peer = other.peer;
    if (peer.host != joiner.peer.host) continue;
    if (stays(all, other))
      return GpuFailure(ALLSUM_MISMATCH, "host ", host, " is a node of the job already; a joiner needs a ",
                        "host of its own, or its own NCCL_HOSTID");
    if (other.is_member()) continue;
    if (peer.slice_bytes != member.peer.slice_bytes || peer.slots != member.peer.slots) {
      return GpuFailure(ALLSUM_MISMATCH, "ALLSUM_CUDA_MEMORY and ALLSUM_CUDA_SLICE give the job ",
                        member.peer.slots, " slices of ", member.peer.slice_bytes, " bytes, and host ", host,
                        " ", peer.slots, " of ", peer.slice_bytes);
    }
    if (std::ranges::count(gpus, peer.gpu) > 0)
      return GpuFailure(ALLSUM_MISMATCH, "two ranks that join use the same GPU of host ", host);
    gpus.push_back(peer.gpu);
  }
  return std::nullopt;
}

}  // namespace

std::optional<GpuFailure> objection_to(std::span<const Candidate> all, int rank) {
  const Candidate& self = all[rank];
  if (!self.is_member()) return objection_to_joiner(all, self);
  if (stays(all, self)) return std::nullopt;
  return given_up(self.rank, "its node has lost a rank, or was silent for too long");
}

Change change_of(std::span<const Candidate> all, int rank) {
  Change change{.generation = all.front().generation + 1,
                .joined = static_cast<int>(all.size() - std::ranges::count_if(all, &Candidate::is_member))};
  if (!all[rank].is_member()) return change;
  const auto members = all.first(all.size() - change.joined);
  change.last_call = std::ranges::min(members, {}, &Candidate::good_calls).good_calls;
  for (int old = 0; old < all.front().world_size; ++old) {
    if (!std::ranges::binary_search(members, old, {}, &Candidate::rank)) change.gone.push_back(old);
  }
  return change;
}

}  // namespace allsum::cuda
