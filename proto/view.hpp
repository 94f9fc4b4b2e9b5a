#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <tuple>
#include <vector>

namespace allsum::proto {

// Each reducer's share of the chunks relative to the fastest one's, from 1 to kFullWeight.
using Weights = std::vector<uint8_t>;
inline constexpr uint8_t kFullWeight = 128;

// Which reducers a job uses, and how much. A reducer's generation only ever grows, and is an even number
// while it is in use. Merging takes the larger of each generation and the later weights, so all sides end
// with the same view in whatever order they learn of changes.
struct View {
  std::vector<uint32_t> generations;
  uint32_t revision = 0;  // of the weights
  Weights weights;
  uint32_t retries = 0;  // times that the lanes were opened afresh with nothing else changed
  static auto fields(auto& m) { return std::tie(m.generations, m.revision, m.weights, m.retries); }

  View() = default;
  explicit View(size_t reducers) : generations(reducers), weights(reducers, kFullWeight) {}
  bool operator==(const View&) const = default;

  size_t size() const { return generations.size(); }
  bool uses(size_t reducer) const { return generations[reducer] % 2 == 0; }
  size_t in_use() const {
    return static_cast<size_t>(std::count_if(generations.begin(), generations.end(),
                                             [](uint32_t generation) { return generation % 2 == 0; }));
  }

  // This view with `reducer` taken out, or taken back.
  View toggled(size_t reducer) const {
    View next = *this;
    ++next.generations[reducer];
    return next;
  }

  View retried() const {
    View next = *this;
    ++next.retries;
    return next;
  }

  View with_weights(const Weights& measured) const {
    View next = *this;
    ++next.revision;
    next.weights = measured;
    return next;
  }

  // `other` has the same size.
  View merged(const View& other) const {
    View next = std::tie(revision, weights) < std::tie(other.revision, other.weights) ? other : *this;
    for (size_t i = 0; i < size(); ++i) next.generations[i] = std::max(generations[i], other.generations[i]);
    next.retries = std::max(retries, other.retries);
    return next;
  }
};

}  // namespace allsum::proto
