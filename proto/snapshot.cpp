#include "proto/snapshot.hpp"

#include <algorithm>
#include <iterator>

namespace allsum::proto {

void keep_earlier(Sighting& known, const Sighting& news) {
  if (news.call == known.call) known.ranks = union_of(known.ranks, news.ranks);
  if (news.call != 0 && (known.call == 0 || news.call < known.call)) known = news;
}

void keep_later(Sighting& known, const Sighting& news) {
  if (news.call == known.call) known.ranks = union_of(known.ranks, news.ranks);
  if (news.call > known.call) known = news;
}

Ranks union_of(const Ranks& one, const Ranks& other) {
  Ranks both;
  std::ranges::set_union(one, other, std::back_inserter(both));
  return both;
}

}  // namespace allsum::proto
