#include "client/cli/plan/plan.hpp"

#include <algorithm>

#include "common/base/link_model.hpp"
#include "common/base/text.hpp"
#include "common/config/settings.hpp"
#include "proto/limits.hpp"

namespace allsum::cli {
namespace {

// A smaller gain is within the model's error, and not worth running a pool for.
constexpr double kLeastGain = 1.01;
// The plugin votes on what it measures, which may fall this far short of the model.
constexpr double kModelError = 1.1;
constexpr int kMostGpusForCollNet = 8;

// A job has its own reducers beside any pool. They sit idle beside a full one, until it loses a reducer.
Estimate as_job_has_it(const Plan& plan, int dedicated) {
  Estimate result = estimate(plan.hardware, plan.workload, {dedicated, plan.has_own_reducers});
  result.pool.colocated &= dedicated < plan.full;
  return result;
}

double cost_of(const Estimate& option) { return option.cost_per_step.value_or(option.step_seconds); }

// Of the pools that the job would take, the smallest with the cheapest step or, without prices, the shortest.
std::optional<Estimate> cheapest_up_to(const Plan& plan, int most) {
  std::optional<Estimate> best;
  for (int size = 1; size <= most; ++size) {
    const Estimate option = as_job_has_it(plan, size);
    if (would_take(plan, option.pool) && (!best || cost_of(option) < cost_of(*best) * (1 - 1e-9)))
      best = option;
  }
  return best;
}

// With no dedicated reducer, allsum's backend runs on the workers' own, unless NCCL's ring is faster.
Estimate without_pool(const Plan& plan) {
  const bool keeps_up = plan.colocated.allreduce_seconds <= plan.ring.allreduce_seconds * (1 + 1e-9);
  return would_take(plan, plan.colocated.pool) && keeps_up ? plan.colocated : plan.ring;
}

Verdict judge(const Plan& plan, const Estimate& pool) {
  const Estimate& ring = plan.ring;
  if (plan.hardware.workers == 2 && !is_faster(pool, without_pool(plan))) return Verdict::kTwoWorkers;
  if (!is_faster(pool, ring)) return Verdict::kNoFaster;
  if (!would_take(plan, pool.pool)) return Verdict::kDeclined;
  if (ring.step_seconds < kLeastGain * pool.step_seconds) return Verdict::kHidden;
  if (pool.cost_per_step && *pool.cost_per_step >= *ring.cost_per_step) return Verdict::kCostsMore;
  if (plan.wants_cheapest && cost_of(without_pool(plan)) <= cost_of(pool)) return Verdict::kOwnAreCheaper;
  return Verdict::kPays;
}

void compare_with_exact_wire(Plan& plan) {
  const Workload exact = plan.workload.on(proto::Wire::kExact);
  const int size = plan.reducers.value_or(
      std::min(full_pool(plan.hardware, exact), static_cast<int>(proto::kMaxReducers)));
  plan.on_exact_wire = estimate(plan.hardware, exact, {size});
  plan.size_for_exact_time = 1;
  while (plan.size_for_exact_time < size &&
         estimate(plan.hardware, plan.workload, {plan.size_for_exact_time}).allreduce_seconds >
             plan.on_exact_wire.allreduce_seconds * (1 + 1e-9))
    ++plan.size_for_exact_time;
}

void choose_job(Plan& plan) {
  plan.job_reducers =
      plan.reducers || plan.advises_pool() ? plan.judged.pool.dedicated : plan.better_size.value_or(0);
  plan.job = plan.job_reducers == 0 ? without_pool(plan) : as_job_has_it(plan, plan.job_reducers);
  if (!would_take(plan, plan.job.pool))
    plan.job = estimate_ring_beside(plan.hardware, plan.workload, plan.job_reducers);
}

}  // namespace

bool is_faster(const Estimate& one, const Estimate& other) {
  return one.allreduce_seconds * kLeastGain <= other.allreduce_seconds;
}

std::string plugins_objection(const PlanInput& input, PoolShape pool) {
  const Workload& work = input.workload;
  if (work.is_fsdp()) return "the plugin takes only all-reduce";
  if (input.hardware.workers == 2) return "the plugin takes no pool on two nodes";
  // Under hybrid sharding each group has one GPU of each node.
  if (input.worker.gpus > kMostGpusForCollNet && work.parallelism == Parallelism::kDdp)
    return cat("NCCL has no CollNet for over ", kMostGpusForCollNet, " GPUs a node");
  if (input.hardware.ring_has_more_cards()) return "the plugin takes no pool where nodes have several cards";
  if (const uint64_t least = config::kSettings.nccl_min_bytes.default_value();
      work.bytes < static_cast<double>(least))
    return cat("the plugin takes no call under ", format_bytes(least));
  // The vote compares rates, on the exact wire.
  Hardware links = input.hardware;
  links.latency = 0;
  const Workload exact = work.on(proto::Wire::kExact);
  if (estimate(links, exact, pool).allreduce_seconds * kGainForVote * kModelError >
      estimate(links, exact, {}).allreduce_seconds)
    return "the plugin votes on the exact wire, where these reducers do not clearly beat the ring";
  return "";
}

bool would_take(const PlanInput& input, PoolShape pool) {
  if (pool.colocated && !input.has_own_reducers) return false;
  return pool.is_ring() || input.backend == Backend::kAllsum || plugins_objection(input, pool).empty();
}

Plan make_plan(const PlanInput& input) {
  const auto with = [&](PoolShape pool) { return estimate(input.hardware, input.workload, pool); };
  Plan plan{input, full_pool(input.hardware, input.workload)};
  const int largest = std::min(plan.full, static_cast<int>(proto::kMaxReducers));
  const std::optional<Estimate> cheapest_pool = cheapest_up_to(plan, largest);
  const int size = input.reducers.value_or(
      input.wants_cheapest && cheapest_pool ? cheapest_pool->pool.dedicated : largest);

  plan.ring = with({});
  plan.dedicated = with({size});
  plan.colocated = with({0, true});
  plan.mixed = with({size < plan.full ? size : (plan.full + 1) / 2, true});
  plan.judged = as_job_has_it(plan, size);
  compare_with_exact_wire(plan);
  if (input.hardware.has_prices()) {
    plan.cheapest = plan.ring;
    for (const Estimate& option : {without_pool(plan), cheapest_pool.value_or(plan.ring)}) {
      if (cost_of(option) * kLeastGain < cost_of(*plan.cheapest)) plan.cheapest = option;
    }
  }
  plan.verdict = judge(plan, plan.judged);
  if (!plan.advises_pool() && cheapest_pool && judge(plan, *cheapest_pool) == Verdict::kPays)
    plan.better_size = cheapest_pool->pool.dedicated;
  choose_job(plan);
  return plan;
}

}  // namespace allsum::cli
