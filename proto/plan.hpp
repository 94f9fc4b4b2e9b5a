#pragma once

#include <cstdint>
#include <tuple>
#include <vector>

namespace allsum::proto {

// Each reducer's share of the chunks relative to the fastest one's, from 0 to kFullWeight.
using Weights = std::vector<uint8_t>;
inline constexpr uint8_t kFullWeight = 128;

// How a view's chunks are dealt. Rank 0 changes it in band, with a kPlan frame. It changes only the speed.
struct Plan {
  // A rank deals chunk g only when all up to g - lead are answered. At most the view's window.
  uint32_t lead = 1;
  Weights weights;
  bool operator==(const Plan&) const = default;
  static auto fields(auto& m) { return std::tie(m.lead, m.weights); }
};

}  // namespace allsum::proto
