#include <array>
#include <cmath>
#include <sstream>
#include <utility>

#include "client/cli/input/wire.hpp"
#include "client/cli/plan/report.hpp"
#include "common/base/link_model.hpp"
#include "common/base/text.hpp"
#include "proto/limits.hpp"

namespace allsum::cli {
namespace {

std::string describe(const MachineType& machine, double gbps) {
  return cat(machine.name, machine.name.empty() ? "" : ", ", show_gbps(gbps),
             machine.price ? cat(", ", show_number(machine.price->per_hour), " an hour") : "",
             machine.date.empty() ? "" : cat(" as of ", machine.date));
}

std::string describe(PoolShape pool) {
  if (!pool.colocated) return show_count(pool.dedicated, "dedicated reducer");
  return cat("a reducer on each worker's machine",
             pool.dedicated > 0 ? cat(" and ", pool.dedicated, " dedicated") : "");
}

std::string change(double before, double after, const char* lower, const char* higher) {
  return cat(show_percent(std::abs(after / before - 1)), " ", after <= before ? lower : higher);
}

std::string show_cost(std::optional<double> cost, double times = 1) {
  return cost ? show_number(*cost * times) : "-";
}

std::string break_even(const Plan& plan) {
  const Estimate &ring = plan.ring, &pool = plan.dedicated;
  const std::string added = show_percent(*pool.cost_per_hour / *ring.cost_per_hour - 1);
  const std::string need = cat("Break-even: the reducers add ", added,
                               " to the hourly cost, so steps must come ", added, " faster. ");
  const auto compute = break_even_compute(ring, pool, plan.workload.overlap);
  if (!compute) return need + "They would not, even if a step were all network.";
  if (std::isinf(*compute)) return need + "Any gain pays.";
  const double step =
      estimate(plan.hardware, {plan.workload.bytes, compute, plan.workload.overlap}, {}).step_seconds;
  return cat(need, "They do if a step with the ring takes under ", show_seconds(step), ", of which ",
             show_seconds(*compute), " is compute.");
}

std::string bottleneck(const Plan& plan) {
  switch (plan.dedicated.bottleneck) {
    case Bottleneck::kReducerLinks:
      return cat(
          "Bottleneck: the reducers' links. It takes ", plan.full, " reducers to fill the workers' links",
          plan.full > static_cast<int>(proto::kMaxReducers) ? cat(", and a job can use ", proto::kMaxReducers)
                                                            : "",
          ".");
    case Bottleneck::kLatency:
      return "Bottleneck: latency. At this size fewer reducers, or colocated ones, are nearly as fast.";
    case Bottleneck::kCompute:
      return "Bottleneck: compute. The all-reduce hides behind it.";
    default:
      return cat("Bottleneck: the workers' links, which ", show_count(plan.full, "reducer"),
                 " can fill. More add no speed.");
  }
}

std::string wire_saving(const Workload& work) {
  const std::string wire = cat("Wire: ", name_of(work.wire));
  if (work.is_narrowed()) {
    return cat(wire, ", so a pool gets ", format_bytes(static_cast<uint64_t>(work.wire_bytes())), " (",
               show_percent(work.wire_bytes() / work.bytes), ") from each worker. The ring sends ",
               name_of(work.dtype), ".");
  }
  return cat(wire, ", which changes nothing, since it leaves ",
             work.of_size(kLeastBytesOnNarrowWire).is_narrowed()
                 ? cat("calls under ", format_bytes(kLeastBytesOnNarrowWire))
                 : cat(name_of(work.dtype)),
             " exact.");
}

std::string against_exact_wire(const Plan& plan) {
  const Estimate& exact = plan.on_exact_wire;
  return cat("On the exact wire, an all-reduce through ", show_count(exact.pool.dedicated, "reducer"),
             " takes ", show_seconds(exact.allreduce_seconds), ". On ", name_of(plan.workload.wire),
             ", a pool of ", plan.size_for_exact_time,
             " is as fast as that, and colocated reducers alone take ",
             show_seconds(plan.colocated.allreduce_seconds), ".");
}

std::string one_lost(const Estimate& pool) {
  if (!pool.step_seconds_one_lost) return "Losing the only reducer stops the job.";
  const bool same = *pool.step_seconds_one_lost <= pool.step_seconds;
  return cat("Losing one reducer pauses the job for up to ALLSUM_SILENCE, and steps are then ",
             same ? "as fast as before."
                  : change(pool.step_seconds, *pool.step_seconds_one_lost, "", "longer until it is back."));
}

std::string wrapped(std::string_view sentence) {
  constexpr size_t kWidth = 100;
  std::istringstream words(printable(sentence));
  std::string text, line;
  for (std::string word; words >> word; line += cat(line.empty() ? "" : " ", word)) {
    if (!line.empty() && line.size() + word.size() >= kWidth) text += std::exchange(line, " ") + "\n";
  }
  return text + line + "\n";
}

}  // namespace

std::string_view name_of(PoolShape pool) {
  if (pool.colocated) return pool.dedicated > 0 ? "mixed" : "colocated";
  return pool.dedicated > 0 ? "dedicated" : "ring";
}

std::string_view name_of(Bottleneck bottleneck) {
  constexpr std::array kNames = {"worker links", "reducer links", "all links", "latency", "compute"};
  return kNames.at(static_cast<size_t>(bottleneck));
}

std::vector<std::string> describe_input(const Plan& plan) {
  const Workload& work = plan.workload;
  std::vector<std::string> lines = {
      cat("Workers: ", plan.hardware.workers, " x ", describe(plan.worker, plan.hardware.worker_gbps)),
      cat("Reducers: ", describe(plan.reducer, plan.hardware.reducer_gbps)),
      cat("Latency: ", show_seconds(plan.hardware.latency), " one way"),
      cat("A step: ", format_bytes(static_cast<uint64_t>(work.bytes)), " of gradients",
          work.compute ? cat(", ", show_seconds(*work.compute), " of compute, ", show_percent(work.overlap),
                             " overlap")
                       : "")};
  if (work.wire != proto::Wire::kExact) lines.push_back(wire_saving(work));
  lines.insert(lines.end(), plan.calibration.begin(), plan.calibration.end());
  return lines;
}

std::string describe_advice(const Plan& plan) {
  const Estimate &ring = plan.ring, &pool = plan.dedicated;
  const std::string size = cat(show_count(pool.pool.dedicated, "reducer"),
                               plan.reducer.name.empty() ? "" : cat(" (", plan.reducer.name, ")"));
  const std::string enough =
      pool.pool.dedicated > plan.full ? cat(", or ", plan.full, " for the same speed") : "";
  const std::string use =
      cat("Use ", size, enough, ". All-reduce is ",
          show_number(ring.allreduce_seconds / pool.allreduce_seconds), " times as fast as a ring");
  const std::string step = cat(plan.workload.compute ? "" : "at best ",
                               change(ring.step_seconds, pool.step_seconds, "shorter", "longer"));
  const std::string against = plan.better_size
                                  ? cat("Do not use this pool, but one of ", *plan.better_size, ". ")
                                  : "Do not use a dedicated pool. ";
  switch (plan.verdict) {
    case Verdict::kPays:
      return cat(use, ", and a step is ", step, " and ",
                 change(*ring.cost_per_step, *pool.cost_per_step, "cheaper", ""), ".");
    case Verdict::kFaster:
      return cat(use, ", and a step is ", step, ".");
    case Verdict::kTwoWorkers:
      if (plan.workload.is_narrowed())
        return against +
               "With two workers, colocated reducers take this wire and already send each byte once.";
      return against +
             "A ring of two workers already sends each byte once, so reducers cannot make it faster.";
    case Verdict::kNoFaster:
      return cat(against, "With ", size, " an all-reduce takes ", show_seconds(pool.allreduce_seconds),
                 ", and with a ring ", show_seconds(ring.allreduce_seconds), ".");
    case Verdict::kHidden:
      return cat(against, "Compute takes the step's time, and ", size, " would save under 1% of it.");
    case Verdict::kCostsMore:
      break;
  }
  return cat(against, "A pool of ", size, " costs more than it saves: a step is ", step, " but ",
             change(*ring.cost_per_step, *pool.cost_per_step, "cheaper", "dearer"), ".");
}

std::string describe_nccl_limit(const Plan& plan) {
  if (!plan.workload.is_narrowed()) return "";
  const bool is_int8 = plan.workload.wire_taken() == proto::Wire::kInt8;
  const std::string needs =
      cat(name_of(plan.workload.wire_taken()),
          " needs the PyTorch backend, init_process_group(\"allsum\"), or the library. The NCCL plugin ");
  if (plan.hardware.workers == 2) return needs + "leaves two nodes on the ring.";
  const auto seconds_on = [&](proto::Wire wire) {
    return estimate(plan.hardware, plan.workload.on(wire), plan.dedicated.pool).allreduce_seconds;
  };
  const std::string small_pool =
      seconds_on(proto::Wire::kExact) * kGainForVote <= plan.ring.allreduce_seconds
          ? ""
          : " It votes on the exact wire, so it takes a pool this small only with the workers' own reducers.";
  const std::string sends =
      plan.workload.on(proto::Wire::kBf16).is_narrowed()
          ? cat(" as ", is_int8 ? "bf16" : name_of(plan.workload.wire_taken()), " in calls from a few MiB")
          : " as it is";
  return cat(is_int8 ? needs : "The NCCL plugin ", "sends ", name_of(plan.workload.dtype), sends,
             ", and an all-reduce then takes ", show_seconds(seconds_on(proto::Wire::kBf16)), ".",
             small_pool);
}

std::vector<std::string> describe_reasons(const Plan& plan) {
  std::vector<std::string> reasons;
  if (plan.workload.is_narrowed()) reasons.push_back(against_exact_wire(plan));
  if (const std::string limit = describe_nccl_limit(plan); !limit.empty()) reasons.push_back(limit);
  reasons.push_back(bottleneck(plan));
  if (plan.cheapest) reasons.push_back(break_even(plan));
  reasons.push_back(one_lost(plan.dedicated));
  if (plan.cheapest && !plan.cheapest->pool.is_ring() &&
      *plan.cheapest->cost_per_step * 1.005 < *plan.dedicated.cost_per_step) {
    reasons.push_back(cat("The cheapest step of all is with ", describe(plan.cheapest->pool), ": ",
                          change(*plan.ring.cost_per_step, *plan.cheapest->cost_per_step, "below", "above"),
                          " the ring's."));
  }
  if (!plan.cheapest)
    reasons.emplace_back("To see whether a pool pays, give --worker-price and --reducer-price.");
  if (!plan.workload.compute) {
    reasons.emplace_back(
        "A step is taken to be all network, the best case for a pool. Give --step-time or --compute-time for "
        "yours.");
  }
  reasons.insert(reasons.end(), plan.notes.begin(), plan.notes.end());
  return reasons;
}

Table comparison(const Plan& plan) {
  Table table = {{"pool", "extra machines", "all-reduce", "step", "step, one lost", "cost/hour",
                  "cost/1000 steps", "bottleneck"}};
  for (const Estimate& option : {plan.ring, plan.dedicated, plan.colocated, plan.mixed}) {
    table.push_back({std::string(name_of(option.pool)), cat(option.pool.dedicated),
                     show_seconds(option.allreduce_seconds), show_seconds(option.step_seconds),
                     option.step_seconds_one_lost ? show_seconds(*option.step_seconds_one_lost) : "-",
                     show_cost(option.cost_per_hour), show_cost(option.cost_per_step, 1000),
                     std::string(name_of(option.bottleneck))});
  }
  return table;
}

std::string to_text(const Plan& plan) {
  std::string text;
  for (const std::string& line : describe_input(plan)) text += wrapped(line);
  text += cat("\n", aligned(comparison(plan), ""), "\n", wrapped(describe_advice(plan)), "\n");
  for (const std::string& line : describe_reasons(plan)) text += wrapped(line);
  return text;
}

}  // namespace allsum::cli
