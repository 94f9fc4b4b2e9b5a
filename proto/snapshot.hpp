#pragma once

#include <vector>

#include "proto/messages.hpp"

namespace allsum::proto {

// A reducer's whole answer to an Inquiry. Its metrics are made of the same.
struct Snapshot {
  struct Job {
    JobState state;
    std::vector<RankState> ranks;
  };

  ReducerState reducer;
  std::vector<Job> jobs;
};

// Both replace `known` if `news` is of an earlier, or a later, call, and join the ranks of the same call.
void keep_earlier(Sighting& known, const Sighting& news);
void keep_later(Sighting& known, const Sighting& news);

}  // namespace allsum::proto
