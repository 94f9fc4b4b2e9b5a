// A plan's advice and its reasons, in words.
#include <cmath>

#include "client/cli/plan/report.hpp"
#include "common/base/text.hpp"
#include "proto/limits.hpp"

namespace allsum::cli {
namespace {

std::string describe(PoolShape pool) {
  if (!pool.colocated) return show_count(pool.dedicated, "dedicated reducer");
  return cat("the workers' own reducers",
             pool.dedicated > 0 ? cat(" and ", pool.dedicated, " dedicated") : "");
}

// "an all-reduce takes 55 ms"
std::string time_of(const Plan& plan, const Estimate& option) {
  return cat(plan.workload.is_fsdp() ? "a step's collectives take " : "an all-reduce takes ",
             show_seconds(option.allreduce_seconds));
}

std::string change(double before, double after, const char* lower, const char* higher) {
  return cat(show_percent(std::abs(after / before - 1)), " ", after <= before ? lower : higher);
}

std::string break_even(const Plan& plan) {
  const Estimate &ring = plan.ring, &pool = plan.judged;
  const std::string added = show_percent(*pool.cost_per_hour / *ring.cost_per_hour - 1);
  const std::string need = cat("Break-even: the reducers add ", added,
                               " to the hourly cost, so steps must come ", added, " faster. ");
  const auto compute = break_even_compute(ring, pool, plan.workload.overlap);
  if (!compute) return need + "They would not, even if a step were all network.";
  if (std::isinf(*compute)) return need + "Any gain pays.";
  const double step = step_around(*compute, ring.allreduce_seconds, plan.workload.overlap);
  return cat(need, "They do if a step with the ring takes under ", show_seconds(step), ", of which ",
             show_seconds(*compute), " is compute.");
}

std::string bottleneck(const Plan& plan) {
  const std::string to_keep_up =
      cat(". It takes ", plan.full, " reducers to keep up with the workers",
          plan.full > static_cast<int>(proto::kMaxReducers) ? cat(", and a job can use ", proto::kMaxReducers)
                                                            : "",
          ".");
  switch (plan.judged.bottleneck) {
    case Bottleneck::kReducerLinks:
      return "Bottleneck: the reducers' links" + to_keep_up;
    case Bottleneck::kAllLinks:
      return "Bottleneck: all links" + to_keep_up;
    case Bottleneck::kReducerCores:
      return "Bottleneck: the reducers' cores" + to_keep_up;
    case Bottleneck::kWorkerCores:
      return "Bottleneck: the workers' cores, which cannot fill their links.";
    case Bottleneck::kLatency:
      return "Bottleneck: latency. At this size fewer reducers, or the workers' own, are nearly as fast.";
    case Bottleneck::kCompute:
      return "Bottleneck: compute. The network's time hides behind it.";
    case Bottleneck::kWorkerLinks:
      break;
  }
  return cat("Bottleneck: the workers' links, which ", show_count(plan.full, "reducer"),
             " can fill. More add no speed.");
}

std::string cores(const Plan& plan) {
  const auto of = [](int needed, const MachineType& machine) {
    return machine.cpus > 0 ? cat(needed, " of ", machine.cpus) : cat(needed);
  };
  const Hardware& hardware = plan.hardware;
  const bool are_short = full_pool({.workers = hardware.workers,
                                    .worker_gbps = hardware.worker_gbps,
                                    .reducer_gbps = hardware.reducer_gbps},
                                   plan.workload) < plan.full;
  return cat("Cores: this rate needs about ", of(plan.judged.worker_cores, plan.worker),
             " on each worker and ", of(plan.judged.reducer_cores, plan.reducer),
             " on each reducer, going by allsum's benchmark without TLS.",
             are_short ? " The reducers' cores cannot fill their links." : "");
}

std::string against_exact_wire(const Plan& plan) {
  const Estimate& exact = plan.on_exact_wire;
  return cat(
      "On the exact wire with ", show_count(exact.pool.dedicated, "reducer"), ", ", time_of(plan, exact),
      ". On ", name_of(plan.workload.wire), ", a pool of ", plan.size_for_exact_time, " is as fast as that",
      would_take(plan, plan.colocated.pool)
          ? cat(", and the workers' own reducers alone take ", show_seconds(plan.colocated.allreduce_seconds))
          : "",
      ".");
}

std::string one_lost(const Estimate& pool) {
  if (!pool.step_seconds_one_lost) return "Losing the only reducer stops the job.";
  const bool same = *pool.step_seconds_one_lost <= pool.step_seconds;
  return cat("Losing one reducer pauses the job for up to ALLSUM_SILENCE, and steps are then ",
             same ? "as fast as before."
                  : change(pool.step_seconds, *pool.step_seconds_one_lost, "", "longer until it is back."));
}

// What a program on NCCL gets from the job that was planned for allsum's own backend.
std::string under_plugin(const Plan& plan) {
  if (const std::string cause = plugins_objection(plan, plan.job.pool); !cause.empty())
    return cat("On NCCL the job would stay on the ring, since ", cause, ".");
  if (plan.workload.wire_taken() != proto::Wire::kInt8) return "The NCCL plugin would take this pool too.";
  const Workload work = plan.workload.on(proto::Wire::kBf16);
  return cat("The NCCL plugin sends ", name_of(work.dtype),
             work.is_narrowed() ? " as bf16 in calls from a few MiB" : " as it is", ", and then ",
             time_of(plan, estimate(plan.hardware, work, plan.job.pool)), ".");
}

std::string advice_for(const Plan& plan, const std::string& size, const std::string& step) {
  const Estimate &ring = plan.ring, &pool = plan.judged;
  return cat(
      "Use ", size, pool.pool.dedicated > plan.full ? cat(", or ", plan.full, " for the same speed") : "",
      pool.pool.colocated ? " beside the workers' own" : "",
      plan.workload.is_fsdp() ? ". The collectives are " : ". All-reduce is ",
      show_number(ring.allreduce_seconds / pool.allreduce_seconds),
      " times as fast as a ring, and a step is ", step,
      pool.cost_per_step ? cat(" and ", change(*ring.cost_per_step, *pool.cost_per_step, "cheaper", "")) : "",
      ".");
}

std::string cause_against(const Plan& plan, const std::string& size, const std::string& step) {
  const Estimate &ring = plan.ring, &pool = plan.judged;
  switch (plan.verdict) {
    case Verdict::kTwoWorkers:
      return is_faster(plan.job, ring)
                 ? "With two workers, colocated reducers take this wire and already send each byte once."
                 : "A ring of two workers already sends each byte once, so reducers cannot make it faster.";
    case Verdict::kNoFaster:
      return cat("With ", size, " ", time_of(plan, pool), ", and with a ring",
                 plan.hardware.ring_has_more_cards() ? " on all the cards " : " ",
                 show_seconds(ring.allreduce_seconds), ".");
    case Verdict::kDeclined:
      return cat("A program on NCCL would stay on the ring, since ", plugins_objection(plan, pool.pool),
                 ". The PyTorch backend has no such limit: plan for it with --backend allsum.");
    case Verdict::kHidden:
      return cat("Compute takes the step's time, and ", size, " would save under 1% of it.");
    case Verdict::kOwnAreCheaper:
      return cat("The cheapest step is with the workers' own reducers alone, where ",
                 time_of(plan, plan.colocated), ".");
    default:
      return cat("A pool of ", size, " costs more than it saves: a step is ", step, " but ",
                 change(*ring.cost_per_step, *pool.cost_per_step, "cheaper", "dearer"), ".");
  }
}

}  // namespace

std::string describe_advice(const Plan& plan) {
  const std::string size = cat(show_count(plan.judged.pool.dedicated, "reducer"),
                               plan.reducer.name.empty() ? "" : cat(" (", plan.reducer.name, ")"));
  const std::string step = cat(plan.workload.compute ? "" : "at best ",
                               change(plan.ring.step_seconds, plan.judged.step_seconds, "shorter", "longer"));
  if (plan.advises_pool()) return advice_for(plan, size, step);
  return cat(plan.better_size ? cat("Do not use this pool, but one of ", *plan.better_size, ". ")
                              : "Do not use a dedicated pool. ",
             cause_against(plan, size, step));
}

std::string describe_backend(const Plan& plan) {
  if (plan.job_backend() == Backend::kAllsum) {
    return cat(plan.workload.wire_taken() == proto::Wire::kInt8 ? "int8" : "This plan",
               " needs the PyTorch backend, init_process_group(\"allsum\"), or the library. ",
               under_plugin(plan));
  }
  if (plan.backend == Backend::kAllsum)
    return "Keep the program on NCCL, since the PyTorch backend needs a pool to match its ring here.";
  if (plan.job.pool.is_ring() || !plan.workload.is_narrowed()) return "";
  return cat("The NCCL plugin sends ", name_of(plan.workload.dtype), " as ", name_of(plan.workload.wire),
             " in calls from a few MiB, and shorter ones as they are.");
}

std::vector<std::string> describe_caveats(const Plan& plan) {
  std::vector<std::string> lines;
  if (!plan.advises_pool()) {
    lines.push_back(cat(describe_advice(plan), " The file has ",
                        plan.job_reducers == 0 ? "no reducers" : show_count(plan.job_reducers, "reducer"),
                        plan.reducers ? ", as you asked." : "."));
  }
  if (const std::string backend = describe_backend(plan); !backend.empty()) lines.push_back(backend);
  return lines;
}

std::vector<std::string> describe_reasons(const Plan& plan) {
  std::vector<std::string> reasons;
  if (const std::string backend = describe_backend(plan); !backend.empty()) reasons.push_back(backend);
  if (would_take(plan, plan.judged.pool)) {
    if (plan.workload.is_narrowed()) reasons.push_back(against_exact_wire(plan));
    reasons.insert(reasons.end(), {bottleneck(plan), cores(plan)});
    reasons.push_back(plan.cheapest ? break_even(plan)
                                    : "To see whether a pool pays, give --worker-price and --reducer-price.");
    reasons.push_back(one_lost(plan.judged));
  }
  if (plan.cheapest && !plan.cheapest->pool.is_ring() &&
      *plan.cheapest->cost_per_step * 1.005 < *plan.job.cost_per_step) {
    reasons.push_back(cat("The cheapest step of all is with ", describe(plan.cheapest->pool), ": ",
                          change(*plan.ring.cost_per_step, *plan.cheapest->cost_per_step, "below", "above"),
                          " the ring's."));
  }
  if (plan.workload.is_fsdp()) {
    reasons.emplace_back(
        "FSDP gains only where an all-gather overlaps a reduce-scatter, as on GPUs. If the model fits one "
        "machine, --parallelism hybrid sends less.");
  }
  if (!plan.job.pool.is_ring() && !plan.worker.fabric.empty()) {
    reasons.push_back(
        cat("allsum uses TCP in place of ", plan.worker.fabric,
            ", which costs more CPU and latency. Measure that with `allsum bench` and --calibrate."));
  }
  if (!plan.workload.compute) {
    reasons.emplace_back(
        "A step is taken to be all network, the best case for a pool. Give --step-time or --compute-time for "
        "yours.");
  }
  reasons.insert(reasons.end(), plan.notes.begin(), plan.notes.end());
  return reasons;
}

}  // namespace allsum::cli
