#pragma once

#include <cstdint>
#include <tuple>
#include <vector>

namespace allsum::proto {

// Each reducer's share of the chunks relative to the fastest one's, from 0 to kFullWeight.
using Weights = std::vector<uint8_t>;
inline constexpr uint8_t kFullWeight = 128;
// The capacity of a spare reducer whose link is as fast as a worker's.
inline constexpr uint16_t kLinkCapacity = 64;

// How a view's chunks are dealt. Rank 0 changes it in band, with a kPlan frame. It changes only the speed.
struct Plan {
  // A rank deals chunk g only when all up to g - lead are answered. At most the view's window.
  uint32_t lead = 1;
  Weights weights;  // of the reducers in use, in the view's order
  // What a spare reducer of full weight is taken to carry. The colocated ones make up for what is lacking.
  uint16_t capacity = kLinkCapacity;
  bool operator==(const Plan&) const = default;
  static auto fields(auto& m) { return std::tie(m.lead, m.weights, m.capacity); }
};

}  // namespace allsum::proto
