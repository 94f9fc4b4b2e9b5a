// allsum plan: compares a ring with three kinds of pool, and decides on the advice.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "client/cli/plan/calibration.hpp"
#include "client/cli/plan/machines.hpp"
#include "client/cli/plan/model.hpp"

namespace allsum::cli {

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
  std::optional<Estimate> cheapest;  // the pool of any kind, or the ring, with the cheapest step
  std::optional<int> better_size;    // a dedicated pool that pays where `dedicated` does not
  Verdict verdict = Verdict::kPays;

  bool advises_pool() const { return is_for_pool(verdict); }
};

Plan make_plan(const PlanInput& input);

}  // namespace allsum::cli
