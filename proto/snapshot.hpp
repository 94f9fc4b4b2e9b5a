#pragma once

#include <vector>

#include "proto/messages.hpp"

namespace allsum::proto {

struct JobSnapshot {
  JobState state;
  std::vector<RankState> ranks;
};

// A reducer's whole answer to a StatusRequest. Its metrics are made from the same data.
struct Snapshot {
  ReducerState reducer;
  std::vector<JobSnapshot> jobs;
};

// Both replace `known` if `news` is of an earlier, or a later, call, and join the ranks of the same call.
inline void keep_earlier(NonFiniteEvent& known, const NonFiniteEvent& news) {
  if (news.call == known.call) known.ranks = union_of(known.ranks, news.ranks);
  if (news.call != 0 && (known.call == 0 || news.call < known.call)) known = news;
}

inline void keep_later(NonFiniteEvent& known, const NonFiniteEvent& news) {
  if (news.call == known.call) known.ranks = union_of(known.ranks, news.ranks);
  if (news.call > known.call) known = news;
}

}  // namespace allsum::proto
