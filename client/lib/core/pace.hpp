// Finds what set the pace of one rank's calls over a second or so, and what a ring would have sent for them.
#pragma once

#include <string>
#include <vector>

#include "client/lib/core/call_meter.hpp"
#include "proto/usage.hpp"

namespace allsum::client {

struct PaceEvidence {
  struct Reducer {
    std::string name;
    bool is_colocated = false;  // on any worker's host
    bool is_here = false;       // on this one
    uint64_t sent = 0;          // bytes, by this rank
    uint64_t received = 0;
    CallMeter::PerReducer answers;
    Duration cpu{};  // that one of its lanes needed for the whole job
  };

  CallMeter::Reading calls;
  std::vector<Reducer> reducers;  // those in use
  size_t world_size = 1;
  size_t hosts = 1;
  double cpu_load = 0;  // the share of the time in calls for which the busiest I/O thread had work
  bool balances = true;
  Duration round_trip{};
};

proto::Usage judge_pace(PaceEvidence evidence);

}  // namespace allsum::client
