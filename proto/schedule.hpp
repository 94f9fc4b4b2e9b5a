// How calls become chunks, and which lane takes each. Both are pure functions of what all ranks share.
#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

#include "proto/chunk.hpp"

namespace allsum::proto {

// The cuts depend on the size of the whole pool, never on which reducers are in use, so a chunk can be
// replayed on any of them.
class CallLayout {
 public:
  struct Piece {
    uint16_t root;
    uint64_t offset;  // in elements, within the root's part if the call has one for each rank
    size_t count;
  };

  CallLayout(const Call& call, size_t world_size, size_t pool_size, size_t chunk_bytes);

  // At least one: an empty call is still matched against the other ranks'.
  uint64_t chunks() const { return chunks_; }
  Piece piece(uint64_t index) const;

 private:
  uint64_t count_;
  uint16_t root_;
  size_t parts_;
  size_t step_;
  uint64_t chunks_;
};

// Deals chunks to the reducers in turn, and each reducer's to its lanes in turn. Lanes are numbered from 0,
// reducer by reducer.
class Schedule {
 public:
  Schedule() = default;
  // For each reducer in the pool: its lanes, or 0 if it is out. At least one is in use.
  explicit Schedule(const std::vector<size_t>& lanes_per_reducer);

  size_t reducers() const { return reducers_.size(); }
  size_t reducer_of(uint64_t chunk) const { return reducers_[chunk % reducers_.size()].index; }
  size_t lane_of(uint64_t chunk) const {
    const Reducer& reducer = reducers_[chunk % reducers_.size()];
    return reducer.first_lane + chunk / reducers_.size() % reducer.lanes;
  }

 private:
  struct Reducer {
    size_t index;
    size_t first_lane;
    size_t lanes;
  };
  std::vector<Reducer> reducers_;
};

}  // namespace allsum::proto
