// How calls become chunks, and which lane takes each. Both are pure functions of what all ranks share.
#pragma once

#include <compare>
#include <cstddef>
#include <cstdint>
#include <vector>

#include "proto/chunk.hpp"
#include "proto/plan.hpp"

namespace allsum::proto {

// Cuts a call so that it divides evenly among `shares` reducers. The cuts never depend on which reducers are
// in use, so a chunk can be replayed on any of them. They fall between groups, and a chunk has at least
// one even if that is more than `chunk_bytes`.
class CallLayout {
 public:
  struct Extent {
    uint16_t root;
    uint64_t offset;  // in elements, within the root's part if the call has one for each rank
    size_t count;

    // Where it starts in a rank's two buffers.
    uint64_t input_byte(const Call& call) const { return byte_in(call, Kind::kReduceScatter); }
    uint64_t output_byte(const Call& call) const { return byte_in(call, Kind::kAllGather); }
    uint64_t byte_in(const Call& call, Kind has_a_part_per_rank) const {
      return (offset + (call.kind == has_a_part_per_rank ? root * call.count : 0)) * size_of(call.dtype);
    }
  };

  CallLayout(const Call& call, size_t world_size, size_t shares, size_t chunk_bytes);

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
  uint16_t reducer = 0;  // its slot on this rank
  uint16_t index = 0;    // among that reducer's lanes
  auto operator<=>(const LaneId&) const = default;
};

// Deals chunks to the reducers by their shares, as evenly spaced as can be, so that even a small call uses
// the whole pool. A reducer's lanes take turns, each for a run of its chunks.
class Schedule {
 public:
  struct Target {
    uint16_t slot = 0;
    size_t lanes = 1;
    uint8_t weight = kFullWeight;
    bool colocated = false;
  };

  // `pool` has the reducers in use, at least one, in the view's order. If all have the weight 0, they count
  // as equal. `capacity` is a Plan's, and not 0.
  Schedule(std::vector<Target> pool, size_t worker_hosts, size_t chunk_bytes,
           uint16_t capacity = kLinkCapacity);

  // The pool's capacity in units of its busiest reducer, which gets one chunk in this many.
  size_t width() const { return width_; }
  // The lanes of that many reducers.
  size_t lanes() const { return lanes_; }
  LaneId lane_of(uint64_t chunk) const {
    const Turn& turn = pattern_[chunk % pattern_.size()];
    if (turn.lanes == 1) return {turn.slot, 0};
    const uint64_t ordinal = chunk / pattern_.size() * turn.share + turn.ordinal;
    return {turn.slot, static_cast<uint16_t>(ordinal / run_ % turn.lanes)};
  }
  // Whether the chunk's reducer has at least half the largest share.
  bool has_large_share(uint64_t chunk) const {
    return 2 * size_t{pattern_[chunk % pattern_.size()].share} >= largest_share_;
  }

 private:
  // One chunk of the repeating pattern.
  struct Turn {
    uint16_t place;  // the reducer's in the view
    uint16_t slot;
    uint16_t lanes;
    uint16_t share;    // the reducer's turns in the pattern
    uint16_t ordinal;  // which of those this is
  };
  std::vector<Turn> pattern_;
  size_t run_;  // in chunks
  size_t largest_share_ = 1;
  size_t width_ = 0;
  size_t lanes_ = 0;
};

}  // namespace allsum::proto
