// Which ranks of a world that has changed can form the next generation: those that make whole nodes. Every
// rank works this out from the same answers.
#pragma once

#include <optional>
#include <span>

#include "client/cuda/failure.hpp"
#include "client/cuda/topology.hpp"

namespace allsum::cuda {

// What each rank tells the others at a change.
struct Candidate {
  bool is_member() const { return local_size > 0; }

  PeerInfo peer;
  int64_t party_size = 0;  // of a joiner
  // Of a member, in the last generation:
  int32_t generation = 0;
  int32_t rank = 0;
  int32_t world_size = 0;
  int32_t local_size = 0;
  uint64_t good_calls = 0;
  int64_t blamed = -1;     // the rank whose loss has failed its calls
  uint64_t has_ended = 0;  // it shrinks, or its calls have failed
  uint64_t join_timeout_ms = 0;
};

// Both take the candidates by their ranks in the world, where members come first.

// Why `rank` cannot be in the next generation, if it cannot.
std::optional<GpuFailure> objection_to(std::span<const Candidate> all, int rank);
// As `rank` sees it, once there is no objection to any.
Change change_of(std::span<const Candidate> all, int rank);

}  // namespace allsum::cuda
