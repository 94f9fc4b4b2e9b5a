// Sets of ranks, and how messages for people name them.
#pragma once

#include <algorithm>
#include <cstdint>
#include <string>
#include <vector>

namespace allsum::proto {

// In ascending order. On the wire it is a bitmap.
struct Ranks : std::vector<uint16_t> {
  using vector::vector;
  bool contains(uint16_t rank) const { return std::binary_search(begin(), end(), rank); }
};

// The ranks below `world_size` for which `holds(rank)` is true.
Ranks ranks_where(size_t world_size, const auto& holds) {
  Ranks ranks;
  for (uint16_t rank = 0; rank < static_cast<uint16_t>(world_size); ++rank) {
    if (holds(rank)) ranks.push_back(rank);
  }
  return ranks;
}

Ranks union_of(const Ranks& one, const Ranks& other);
Ranks without(Ranks ranks, const Ranks& left_out);
Ranks complement_of(const Ranks& ranks, size_t world_size);

// The number that messages show for each rank (allsum_options.rank_labels). Without labels it is the rank.
struct RankLabels {
  std::vector<int> labels;

  int of(uint16_t rank) const { return rank < labels.size() ? labels[rank] : rank; }
  // "rank 1, rank 2 and 9 more"
  std::string format(const Ranks& ranks) const;
};

}  // namespace allsum::proto
