#pragma once

#include <vector>

#include "proto/messages.hpp"

namespace allsum::proto {

// A reducer's whole answer to a StatusRequest. Its metrics are made from the same data.
struct Snapshot {
  struct Job {
    JobState state;
    std::vector<RankState> ranks;
  };

  ReducerState reducer;
  std::vector<Job> jobs;
};

// Both replace `known` if `news` is of an earlier, or a later, call, and join the ranks of the same call.
void keep_earlier(NonFiniteEvent& known, const NonFiniteEvent& news);
void keep_later(NonFiniteEvent& known, const NonFiniteEvent& news);

}  // namespace allsum::proto
