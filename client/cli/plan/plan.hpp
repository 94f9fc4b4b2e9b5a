// allsum plan: compares a ring with three kinds of pool, and decides on the advice.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "client/cli/plan/estimate.hpp"
#include "client/cli/plan/machines.hpp"

namespace allsum::cli {

// What a run of allsum bench measured.
struct BenchResults {
  struct AllReduceTime {
    double bytes;  // what one rank sent, so that rates are those of the links on any wire
    double seconds;
  };
  std::string file;  // for messages
  int workers = 0;   // in each job
  int jobs = 1;
  int machines = 1;  // that ran the workers
  int reducers = 0;
  bool pool_is_local = false;
  bool generator_was_limit = false;
  std::optional<double> reducer_alone_gbps;  // payload, the mean of the reducers that were probed
  std::vector<AllReduceTime> calls;          // all-reduces, by rising size
  std::optional<proto::Wire> wire;           // of the largest of them; older files do not say

  // The payload rate, in each direction, on one machine's link.
  double machine_gbps(const AllReduceTime& call) const {
    return call.bytes * 8e-9 / call.seconds * workers * jobs / machines;
  }
};

struct PlanInput {
  MachineType worker;  // as named or described, before any calibration
  MachineType reducer;
  Hardware hardware;
  Workload workload;
  std::optional<int> reducers;  // a pool to judge
  bool wants_cheapest = false;
  std::optional<BenchResults> measured;
  std::vector<std::string> notes;        // on where the figures come from
  std::vector<std::string> calibration;  // what was measured, and how far to trust it
};

// Puts the measured rates and latency into `input.hardware`, where a rate of 0 is unknown.
void calibrate(PlanInput& input);
// After that, notes if the run took another wire than the workload does.
void compare_wires(PlanInput& input);

enum class Verdict { kPays, kFaster, kTwoWorkers, kNoFaster, kHidden, kCostsMore };

constexpr bool is_for_pool(Verdict verdict) {
  return verdict == Verdict::kPays || verdict == Verdict::kFaster;
}

struct Plan : PlanInput {
  int full = 0;  // the smallest dedicated pool that fills the workers' links; it may exceed kMaxReducers
  Estimate ring;
  Estimate dedicated;  // the pool recommended or judged
  Estimate colocated;
  Estimate mixed;
  Estimate on_exact_wire;            // the pool that is judged, or else a full one
  int size_for_exact_time = 0;       // the smallest dedicated pool that is as fast as that on the plan's wire
  std::optional<Estimate> cheapest;  // the pool of any kind, or the ring, with the cheapest step
  std::optional<int> better_size;    // a dedicated pool that pays where `dedicated` does not
  Verdict verdict = Verdict::kPays;

  bool advises_pool() const { return is_for_pool(verdict); }
};

Plan make_plan(const PlanInput& input);

}  // namespace allsum::cli
