#pragma once

#include <optional>

#include "client/lib/combine/segment.hpp"
#include "client/lib/runtime/communicator.hpp"
#include "common/host/host_map.hpp"

namespace allsum::client {

// The ranks of this host, and their place in the job.
struct Team {
  const std::vector<int>& ranks() const { return map.ranks_on(position.host); }
  size_t local_rank() const { return static_cast<size_t>(position.local_rank); }
  Segment::RankState& mine() const { return segment.states()[local_rank()]; }
  // The local rank that takes a rail's pieces to the pool.
  size_t carrier_of(size_t rail) const { return rail % ranks().size(); }

  host::HostMap map;
  host::HostMap::Position position;
  size_t rails;
  uint64_t nonce;  // the same on all ranks, and unique to the job
  Segment segment;
};

// Finds out through `world` which ranks share a host, and gives each host's its memory. Either every rank
// gets a team or none does: when some cannot share memory, which one of them says, or when `world` fails.
std::optional<Team> form_team(Communicator& world);

}  // namespace allsum::client
