// A HostMap whose hosts, here called nodes, have equal numbers of GPUs. The GPUs with the same local rank on
// every node form a rail, which is one job on the reducers.
#pragma once

#include <array>
#include <cstdint>
#include <span>
#include <string>
#include <vector>

#include "common/host/host_map.hpp"

namespace allsum::cuda {

// What each rank tells the others about itself.
struct PeerInfo {
  uint64_t host = 0;  // a digest of the host id
  std::array<char, 64> host_name{};
  std::array<char, 16> gpu{};
  uint64_t slice_bytes = 0;
  uint64_t slots = 0;
  uint64_t gives_nccl = 0;
  uint64_t nonce = 0;
};

// The host's name, quoted for a message.
std::string host_of(const PeerInfo& rank);

class Topology {
 public:
  // Throws the same GpuFailure on every rank if they cannot work together.
  Topology(std::span<const PeerInfo> ranks, int rank);

  int rank() const { return rank_; }
  int world_size() const { return map_.world_size(); }
  int nodes() const { return map_.hosts(); }
  int local_size() const { return static_cast<int>(map_.ranks_on(0).size()); }
  int node() const { return position_of(rank_).host; }
  int local_rank() const { return position_of(rank_).local_rank; }

  host::HostMap::Position position_of(int rank) const { return map_.position_of(rank); }
  int rank_at(int node, int local_rank) const { return map_.ranks_on(node)[static_cast<size_t>(local_rank)]; }
  int neighbour(int local_rank) const { return rank_at(node(), local_rank); }
  // The ranks of this GPU's rail, by node. To the reducers, a node's number is its rank in the rail.
  const std::vector<int>& rail() const { return rail_; }

 private:
  int rank_;
  host::HostMap map_;
  std::vector<int> rail_;
};

}  // namespace allsum::cuda
