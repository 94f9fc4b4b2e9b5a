// Finds whether a run's bottleneck was the pool or the load generator, the machine that ran the workers.
#pragma once

#include <string>
#include <vector>

#include "client/cli/bench/measure.hpp"

namespace allsum::cli {

// The payload rate from all ranks together into one reducer.
struct ReducerRate {
  std::string address;
  double gbps;
};

struct LoadGenerator {
  enum class Limit { kUnknown, kPool, kLink, kCpu, kSharedMachine };
  Limit limit = Limit::kUnknown;
  double cpu_share = 0;            // during the largest calls
  double gbps = 0;                 // the most payload that one machine sent
  std::vector<ReducerRate> alone;  // empty unless the pool was probed
  double sum_alone_gbps = 0;

  bool is_bottleneck() const { return limit != Limit::kUnknown && limit != Limit::kPool; }
};

// All ranks of `comm` call these three together.
int count_machines(Communicator& comm);
// Returns a random job name for a further communicator, the same on every rank.
std::string agree_on_name(Communicator& comm);
// Judges by the run's largest calls. Where it can, it also loads the whole pool, and then each reducer alone.
LoadGenerator examine_generator(RunContext& run, const ResultRow& largest, int machines,
                                const std::vector<ReducerTraffic>& reducers);

}  // namespace allsum::cli
