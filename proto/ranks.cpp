#include "proto/ranks.hpp"

#include <iterator>

#include "common/base/text.hpp"

namespace allsum::proto {

Ranks union_of(const Ranks& one, const Ranks& other) {
  Ranks both;
  std::ranges::set_union(one, other, std::back_inserter(both));
  return both;
}

Ranks without(Ranks ranks, const Ranks& left_out) {
  std::erase_if(ranks, [&left_out](uint16_t rank) { return left_out.contains(rank); });
  return ranks;
}

Ranks complement_of(const Ranks& ranks, size_t world_size) {
  return ranks_where(world_size, [&ranks](uint16_t rank) { return !ranks.contains(rank); });
}

std::string RankLabels::format(const Ranks& ranks) const {
  const size_t named = std::min<size_t>(ranks.size(), 8);
  std::string text;
  for (size_t i = 0; i < named; ++i) {
    if (i > 0) text += i + 1 == ranks.size() ? " and " : ", ";
    text += cat("rank ", of(ranks[i]));
  }
  return named < ranks.size() ? cat(text, " and ", ranks.size() - named, " more") : text;
}

}  // namespace allsum::proto
