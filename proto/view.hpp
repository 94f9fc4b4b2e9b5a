#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <tuple>
#include <vector>

namespace allsum::proto {

// How fast each reducer is beside the fastest, from 1 to kFullSpeed.
using Speeds = std::vector<uint8_t>;
inline constexpr uint8_t kFullSpeed = 128;

// Which reducers a job uses, and how much. Each has a counter, even while it is in use, that only ever grows.
// Merging takes the larger in each place and the later speeds, so everyone ends with the same view whatever
// the order of the news.
struct View {
  std::vector<uint32_t> turns;
  uint32_t revision = 0;  // of the speeds
  Speeds speeds;
  uint32_t retries = 0;  // times that the lanes were opened afresh with nothing else changed
  static auto fields(auto& m) { return std::tie(m.turns, m.revision, m.speeds, m.retries); }

  View() = default;
  explicit View(size_t reducers) : turns(reducers), speeds(reducers, kFullSpeed) {}
  bool operator==(const View&) const = default;

  size_t size() const { return turns.size(); }
  bool uses(size_t reducer) const { return turns[reducer] % 2 == 0; }
  size_t in_use() const {
    return static_cast<size_t>(
        std::count_if(turns.begin(), turns.end(), [](uint32_t turn) { return turn % 2 == 0; }));
  }

  // This view with `reducer` taken out, or taken back.
  View flipped(size_t reducer) const {
    View next = *this;
    ++next.turns[reducer];
    return next;
  }

  View retried() const {
    View next = *this;
    ++next.retries;
    return next;
  }

  View with_speeds(const Speeds& measured) const {
    View next = *this;
    ++next.revision;
    next.speeds = measured;
    return next;
  }

  // `other` has the same size.
  View merged(const View& other) const {
    View next = std::tie(revision, speeds) < std::tie(other.revision, other.speeds) ? other : *this;
    for (size_t i = 0; i < size(); ++i) next.turns[i] = std::max(turns[i], other.turns[i]);
    next.retries = std::max(retries, other.retries);
    return next;
  }
};

}  // namespace allsum::proto
