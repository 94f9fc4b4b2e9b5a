#include "client/cli/plan/plan.hpp"

#include <algorithm>

#include "proto/limits.hpp"

namespace allsum::cli {
namespace {

// A smaller gain is within the model's error, and not worth running a pool for.
constexpr double kLeastGain = 1.01;

// The smallest pool with the cheapest step or, without prices, with the shortest step.
Estimate cheapest_up_to(const PlanInput& input, int most, bool colocated) {
  const auto cost = [](const Estimate& option) { return option.cost_per_step.value_or(option.step_seconds); };
  std::optional<Estimate> best;
  for (int size = colocated ? 0 : 1; size <= most; ++size) {
    const Estimate option = estimate(input.hardware, input.workload, {size, colocated});
    if (!best || cost(option) < cost(*best) * (1 - 1e-9)) best = option;
  }
  return *best;
}

Verdict judge(const Plan& plan, const Estimate& pool) {
  const Estimate& ring = plan.ring;
  if (plan.hardware.workers == 2) return Verdict::kTwoWorkers;
  if (ring.allreduce_seconds < kLeastGain * pool.allreduce_seconds) return Verdict::kNoFaster;
  if (ring.step_seconds < kLeastGain * pool.step_seconds) return Verdict::kHidden;
  if (!pool.cost_per_step) return Verdict::kFaster;
  return *pool.cost_per_step < *ring.cost_per_step ? Verdict::kPays : Verdict::kCostsMore;
}

}  // namespace

Plan make_plan(const PlanInput& input) {
  const auto with = [&](PoolShape pool) { return estimate(input.hardware, input.workload, pool); };
  Plan plan{input, full_pool(input.hardware)};
  const int largest = std::min(plan.full, static_cast<int>(proto::kMaxReducers));
  const Estimate cheapest_dedicated = cheapest_up_to(input, largest, false);
  const int size =
      input.reducers.value_or(input.wants_cheapest ? cheapest_dedicated.pool.dedicated : largest);

  plan.ring = with({});
  plan.dedicated = with({size});
  plan.colocated = with({0, true});
  // Beside a full pool, the workers' own reducers would sit idle.
  plan.mixed = with({size < plan.full ? size : (plan.full + 1) / 2, true});
  plan.on_exact_wire =
      estimate(input.hardware, input.workload.on(proto::Wire::kExact), {input.reducers.value_or(largest)});
  plan.size_for_exact_time = 1;
  while (with({plan.size_for_exact_time}).allreduce_seconds >
         plan.on_exact_wire.allreduce_seconds * (1 + 1e-9))
    ++plan.size_for_exact_time;
  if (input.hardware.has_prices()) {
    plan.cheapest = plan.ring;
    for (const Estimate& option : {cheapest_dedicated, cheapest_up_to(input, largest, true)}) {
      if (*option.cost_per_step * kLeastGain < *plan.cheapest->cost_per_step) plan.cheapest = option;
    }
  }
  plan.verdict = judge(plan, plan.dedicated);
  if (const Verdict other = judge(plan, cheapest_dedicated); !plan.advises_pool() && is_for_pool(other)) {
    plan.better_size = cheapest_dedicated.pool.dedicated;
  }
  return plan;
}

}  // namespace allsum::cli
