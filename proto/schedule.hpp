// How calls become chunks, and which lane takes each. Both are pure functions of what all ranks share.
#pragma once

#include <compare>
#include <cstddef>
#include <cstdint>
#include <vector>

#include "proto/chunk.hpp"
#include "proto/plan.hpp"

namespace allsum::proto {

// The cuts depend on the size of the whole pool, never on which reducers are in use, so a chunk can be
// replayed on any of them.
class CallLayout {
 public:
  struct Extent {
    uint16_t root;
    uint64_t offset;  // in elements, within the root's part if the call has one for each rank
    size_t count;
  };

  CallLayout(const Call& call, size_t world_size, size_t pool_size, size_t chunk_bytes);

  // At least one: an empty call is still matched against the other ranks'.
  uint64_t chunks() const { return chunks_; }
  uint64_t elements() const { return count_ * parts_; }
  Extent extent(uint64_t index) const;

 private:
  uint64_t count_;
  uint16_t root_;
  size_t parts_;
  size_t step_;
  uint64_t chunks_;
};

struct LaneId {
  uint16_t reducer = 0;  // its place in the pool
  uint16_t index = 0;    // among that reducer's lanes
  auto operator<=>(const LaneId&) const = default;
};

// Deals chunks to the reducers by their shares, as evenly spaced as can be, so that even a small call uses
// the whole pool. A reducer's lanes take turns, each for a run of its chunks.
class Schedule {
 public:
  struct Target {
    size_t lanes = 0;  // 0 if it is out
    uint8_t weight = kFullWeight;
    bool colocated = false;
  };

  // At least one reducer must be in use. If all of those have the weight 0, they count as equal.
  Schedule(std::vector<Target> pool, size_t worker_hosts, size_t chunk_bytes);

  // The pool's capacity in units of its busiest reducer, which gets one chunk in this many.
  size_t width() const { return width_; }
  // The lanes of that many reducers.
  size_t lanes() const { return lanes_; }
  LaneId lane_of(uint64_t chunk) const {
    const Assignment& slot = pattern_[chunk % pattern_.size()];
    if (slot.lanes == 1) return {slot.reducer, 0};
    const uint64_t ordinal = chunk / pattern_.size() * slot.share + slot.ordinal;
    return {slot.reducer, static_cast<uint16_t>(ordinal / run_ % slot.lanes)};
  }
  // Whether the chunk's reducer has at least half the largest share.
  bool has_large_share(uint64_t chunk) const {
    return 2 * size_t{pattern_[chunk % pattern_.size()].share} >= largest_share_;
  }

 private:
  // One slot of the repeating pattern.
  struct Assignment {
    uint16_t reducer;
    uint16_t lanes;
    uint16_t share;    // the reducer's slots in the pattern
    uint16_t ordinal;  // which of those this is
  };
  std::vector<Assignment> pattern_;
  size_t run_;  // in chunks
  size_t largest_share_ = 1;
  size_t width_ = 0;
  size_t lanes_ = 0;
};

}  // namespace allsum::proto
