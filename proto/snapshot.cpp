#include "proto/snapshot.hpp"

namespace allsum::proto {

void keep_earlier(NonFiniteEvent& known, const NonFiniteEvent& news) {
  if (news.call == known.call) known.ranks = union_of(known.ranks, news.ranks);
  if (news.call != 0 && (known.call == 0 || news.call < known.call)) known = news;
}

void keep_later(NonFiniteEvent& known, const NonFiniteEvent& news) {
  if (news.call == known.call) known.ranks = union_of(known.ranks, news.ranks);
  if (news.call > known.call) known = news;
}

}  // namespace allsum::proto
