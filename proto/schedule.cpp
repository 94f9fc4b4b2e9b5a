#include "proto/schedule.hpp"

#include <algorithm>

namespace allsum::proto {
namespace {

// Below this a second reducer costs more in packets than it saves in bytes.
constexpr uint64_t kSmallestShare = 4096;
constexpr uint64_t kCutAlignment = 512;

constexpr uint64_t divide_up(uint64_t value, uint64_t by) { return (value + by - 1) / by; }

// The largest chunks that give every reducer the same number of them.
size_t even_chunk_bytes(uint64_t call_bytes, size_t pool_size, size_t chunk_bytes) {
  const uint64_t rounds = std::max<uint64_t>(1, divide_up(call_bytes, pool_size * chunk_bytes));
  const uint64_t even = divide_up(call_bytes, rounds * pool_size * kCutAlignment) * kCutAlignment;
  return std::min<uint64_t>(chunk_bytes, std::max(even, kSmallestShare));
}

}  // namespace

CallLayout::CallLayout(const Call& call, size_t world_size, size_t pool_size, size_t chunk_bytes)
    : count_(call.count),
      root_(call.root),
      parts_(call.kind == Kind::kReduceScatter || call.kind == Kind::kAllGather ? world_size : 1),
      step_(even_chunk_bytes(count_ * parts_ * size_of(call.wire), pool_size, chunk_bytes) /
            size_of(call.wire)),
      chunks_(std::max<uint64_t>(1, divide_up(count_, step_) * parts_)) {}

CallLayout::Piece CallLayout::piece(uint64_t index) const {
  // The ranks' parts are interleaved, so that all their links work at once.
  const uint64_t offset = index / parts_ * step_;
  return {static_cast<uint16_t>(root_ + index % parts_), offset, std::min<uint64_t>(step_, count_ - offset)};
}

Schedule::Schedule(const std::vector<size_t>& lanes_per_reducer) {
  size_t first_lane = 0;
  for (size_t index = 0; index < lanes_per_reducer.size(); ++index) {
    if (lanes_per_reducer[index] > 0) reducers_.push_back({index, first_lane, lanes_per_reducer[index]});
    first_lane += lanes_per_reducer[index];
  }
}

}  // namespace allsum::proto
