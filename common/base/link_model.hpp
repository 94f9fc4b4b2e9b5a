// How long an all-reduce takes, in units of the time that a worker's link needs for the message. `allsum
// plan` predicts with this, and the NCCL plugin's nodes vote with it. docs/planning.md has the model.
#pragma once

namespace allsum {

// The plugin takes a pool only if it is at least this many times as fast as the ring.
inline constexpr double kGainForVote = 1.05;

constexpr double ring_link_times(double workers) { return 2 * (workers - 1) / workers; }

}  // namespace allsum
