// How calls become chunks, and which lane takes each. Both are pure functions of what all ranks share.
#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

#include "proto/chunk.hpp"
#include "proto/view.hpp"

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
  Extent extent(uint64_t index) const;

 private:
  uint64_t count_;
  uint16_t root_;
  size_t parts_;
  size_t step_;
  uint64_t chunks_;
};

// Deals chunks to the reducers by their shares, as evenly spaced as can be, and each reducer's to its lanes
// in turn. Lanes are numbered from 0, reducer by reducer.
class Schedule {
 public:
  struct Target {
    size_t lanes = 0;  // 0 if it is out
    uint8_t weight = kFullWeight;
    bool colocated = false;
  };

  Schedule() = default;
  // At least one reducer must be in use.
  Schedule(const std::vector<Target>& pool, size_t worker_hosts);

  // The pool's capacity in units of its busiest reducer, which gets one chunk in this many.
  size_t width() const { return width_; }
  size_t reducer_of(uint64_t chunk) const { return pattern_[chunk % pattern_.size()].reducer; }
  size_t lane_of(uint64_t chunk) const {
    const Assignment& assignment = pattern_[chunk % pattern_.size()];
    return assignment.first_lane +
           (chunk / pattern_.size() * assignment.share + assignment.ordinal) % assignment.lanes;
  }

 private:
  // One slot of the repeating pattern.
  struct Assignment {
    uint16_t reducer;
    uint16_t first_lane;
    uint16_t lanes;
    uint16_t share;    // the reducer's slots in the pattern
    uint16_t ordinal;  // which of those this is
  };
  std::vector<Assignment> pattern_;
  size_t width_ = 0;
};

}  // namespace allsum::proto
