// A plan's input and its table of pools, and the whole as text.
#include <array>
#include <sstream>
#include <utility>

#include "client/cli/input/wire.hpp"
#include "client/cli/plan/report.hpp"
#include "common/base/text.hpp"

namespace allsum::cli {
namespace {

std::string describe(const MachineType& machine, double gbps, std::string_view currency) {
  const std::string text = cat(machine.name, machine.name.empty() ? "" : ", ", show_gbps(gbps));
  const char* spot = machine.is_spot ? ", spot" : "";
  if (!machine.price) return text + spot;
  return cat(text, spot, ", ", show_number(machine.price->per_hour), currency.empty() ? "" : " ", currency,
             " an hour", machine.date.empty() ? "" : cat(" as of ", machine.date));
}

std::string describe_step(const Workload& work) {
  const auto size = [](double bytes) { return format_bytes(static_cast<uint64_t>(bytes)); };
  constexpr std::array kKinds = {"A step: ", "A step of FSDP: ", "A step of hybrid sharding: "};
  return cat(kKinds.at(static_cast<size_t>(work.parallelism)), size(work.bytes), " of gradients",
             work.is_fsdp() ? cat(", ", size(work.weight_bytes), " of weights gathered twice") : "",
             work.compute ? cat(", ", show_seconds(*work.compute), " of compute, ",
                                show_percent(work.overlap), " overlap")
                          : "");
}

std::string show_cost(std::optional<double> cost, double times = 1) {
  return cost ? show_number(*cost * times) : "-";
}

std::string wire_saving(const Workload& work) {
  const std::string wire = cat("Wire: ", name_of(work.wire));
  if (work.is_narrowed()) {
    return cat(wire, ", so a pool gets ", format_bytes(static_cast<uint64_t>(work.wire_bytes())), " (",
               show_percent(work.wire_bytes() / work.bytes), ") from each worker. The ring sends ",
               name_of(work.dtype), ".");
  }
  return cat(wire, ", which changes nothing, since it leaves ",
             work.one_allreduce(kLeastBytesOnNarrowWire).is_narrowed()
                 ? cat("calls under ", format_bytes(kLeastBytesOnNarrowWire))
                 : cat(name_of(work.dtype)),
             " exact.");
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
  constexpr std::array kNames = {"worker links",  "reducer links", "all links", "worker cores",
                                 "reducer cores", "latency",       "compute"};
  return kNames.at(static_cast<size_t>(bottleneck));
}

std::string_view currency_of(const Plan& plan) {
  for (const MachineType* machine : {&plan.worker, &plan.reducer}) {
    if (machine->price && !machine->price->currency.empty()) return machine->price->currency;
  }
  return "";
}

std::string_view cost_unit(const Plan& plan) {
  return currency_of(plan).empty() ? "cost" : currency_of(plan);
}

std::vector<std::string> describe_input(const Plan& plan) {
  const Hardware& hardware = plan.hardware;
  std::vector<std::string> lines = {
      cat("Workers: ", hardware.workers, " x ",
          describe(plan.worker, hardware.worker_gbps, currency_of(plan))),
      cat("Reducers: ", describe(plan.reducer, hardware.reducer_gbps, currency_of(plan))),
      cat("Latency: ", show_seconds(hardware.latency), " one way"), describe_step(plan.workload)};
  if (hardware.ring_has_more_cards()) {
    lines.push_back(cat("Network: allsum uses one card over TCP, and NCCL's ring has ",
                        show_gbps(hardware.ring_gbps),
                        plan.worker.fabric.empty() ? "" : cat(" with ", plan.worker.fabric),
                        ". Give --ring-gbps if yours has less."));
  }
  if (plan.workload.wire != proto::Wire::kExact) lines.push_back(wire_saving(plan.workload));
  lines.insert(lines.end(), plan.calibration.begin(), plan.calibration.end());
  return lines;
}

Table comparison(const Plan& plan) {
  Table table = {{"pool", "extra machines", plan.workload.is_fsdp() ? "collectives" : "all-reduce", "step",
                  "step, one lost", cat(cost_unit(plan), "/hour"), cat(cost_unit(plan), "/1000 steps"),
                  "bottleneck"}};
  for (const Estimate& option : {plan.ring, plan.dedicated, plan.colocated, plan.mixed}) {
    std::vector<std::string> row = {
        std::string(name_of(option.pool)),
        cat(option.pool.dedicated),
        show_seconds(option.allreduce_seconds),
        show_seconds(option.step_seconds),
        option.step_seconds_one_lost ? show_seconds(*option.step_seconds_one_lost) : "-",
        show_cost(option.cost_per_hour),
        show_cost(option.cost_per_step, 1000),
        std::string(name_of(option.bottleneck))};
    // A pool that is faster only on paper gets no figures, so that nobody counts on its saving.
    if (!would_take(plan, option.pool) && is_faster(option, plan.ring)) {
      std::fill(row.begin() + 2, row.end(), "-");
      row.back() = option.pool.colocated && !plan.has_own_reducers ? "turned off" : "not on NCCL";
    }
    table.push_back(row);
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
