#include "proto/snapshot.hpp"

namespace allsum::proto {

void keep_earlier(Sighting& known, const Sighting& news) {
  if (news.call == known.call) known.ranks = union_of(known.ranks, news.ranks);
  if (news.call != 0 && (known.call == 0 || news.call < known.call)) known = news;
}

void keep_later(Sighting& known, const Sighting& news) {
  if (news.call == known.call) known.ranks = union_of(known.ranks, news.ranks);
  if (news.call > known.call) known = news;
}

}  // namespace allsum::proto
