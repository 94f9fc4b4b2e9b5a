// allsum plan: compares a ring with three kinds of pool, and decides on the advice and on the job to emit.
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

// As a program names it to init_process_group: NCCL under the plugin, or allsum's backend or library.
enum class Backend { kNccl, kAllsum };

struct PlanInput {
  MachineType worker;  // as named or described, before any calibration
  MachineType reducer;
  Hardware hardware;
  Workload workload;
  Backend backend = Backend::kNccl;
  bool has_own_reducers = true;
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

// Why the NCCL plugin would leave this job on the ring beside `pool`. Empty if it would take the pool.
// tests/plan/test_routes_lab.py holds this to the plugin's own decisions.
std::string plugins_objection(const PlanInput& input, PoolShape pool);
// Whether the job, on its backend, would send its gradients that way.
bool would_take(const PlanInput& input, PoolShape pool);

// By a margin that is worth running a pool for.
bool is_faster(const Estimate& one, const Estimate& other);

// Without prices, a pool pays if it shortens the step.
enum class Verdict { kPays, kTwoWorkers, kNoFaster, kDeclined, kHidden, kCostsMore, kOwnAreCheaper };

struct Plan : PlanInput {
  int full = 0;  // the smallest dedicated pool that keeps up with the workers; it may exceed kMaxReducers
  Estimate ring;
  Estimate dedicated;  // the pool that is recommended or judged, alone
  Estimate colocated;
  Estimate mixed;
  Estimate judged;                   // that pool with the own reducers that the job has
  Estimate on_exact_wire;            // the pool that was given, or else a full one
  int size_for_exact_time = 0;       // the smallest dedicated pool that is as fast as that on the plan's wire
  std::optional<Estimate> cheapest;  // of the ring and the pools that the job would take
  std::optional<int> better_size;    // a dedicated pool that pays where `judged` does not
  Verdict verdict = Verdict::kPays;
  int job_reducers = 0;  // what a job file asks for: the pool that was given, or else the advice
  Estimate job;          // the route that this job takes

  bool advises_pool() const { return verdict == Verdict::kPays; }
  Backend job_backend() const { return job.pool.is_ring() ? Backend::kNccl : backend; }
};

Plan make_plan(const PlanInput& input);

}  // namespace allsum::cli
