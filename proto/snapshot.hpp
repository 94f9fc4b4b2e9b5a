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

// Both replace `known` if `news` is of a later, or an earlier, call, and join the ranks of the same call.
inline void keep_later(NonFiniteEvent& known, const NonFiniteEvent& news) {
  if (news.call == known.call)
    known = {known.call, union_of(known.ranks, news.ranks), std::min(known.at_us, news.at_us)};
  if (news.call > known.call) known = news;
}

inline void keep_earlier(NonFiniteEvent& known, const NonFiniteEvent& news) {
  if (news.call == known.call || known.call == 0) keep_later(known, news);
  if (news.call != 0 && news.call < known.call) known = news;
}

}  // namespace allsum::proto
