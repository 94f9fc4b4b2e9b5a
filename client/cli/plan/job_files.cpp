// Job files are the examples in deploy/ with the plan's values. There, a line whose value comes from the plan
// ends in "# plan: FORMAT", where FORMAT is that value as a format string of fmt.
#include <fmt/args.h>
#include <fmt/core.h>

#include <algorithm>

#include "client/cli/input/names.hpp"
#include "client/cli/plan/report.hpp"
#include "common/base/text.hpp"
#include "common/config/values.hpp"

namespace allsum::cli {
namespace {

constexpr std::string_view kMarker = "  # plan: ";

std::string type_or(const MachineType& machine, const char* placeholder) {
  return machine.name.empty() ? placeholder : quote(machine.type());
}

std::string node_selector(const MachineType& machine) {
  return machine.name.empty() ? "" : cat("{node.kubernetes.io/instance-type: ", quote(machine.type()), "}");
}

// What a FORMAT can name. A user's text goes in only through quote().
fmt::dynamic_format_arg_store<fmt::format_context> values_of(const Plan& plan) {
  const MachineType &worker = plan.worker, &reducer = plan.reducer;
  const int gpus = worker.name.empty() ? 1 : worker.gpus, cpus = reducer.cpus > 0 ? reducer.cpus : 16;
  const char* no_accelerator = gpus > 0 ? "ACCELERATOR_TYPE" : "ACCELERATOR_TYPE_UNSPECIFIED";

  fmt::dynamic_format_arg_store<fmt::format_context> values;
  const auto set = [&values](const char* name, const auto& value) {
    values.push_back(fmt::arg(name, value));
  };
  set("workers", plan.hardware.workers);
  set("other_workers", plan.hardware.workers - 1);
  set("worker_type", type_or(worker, "WORKER_MACHINE_TYPE"));
  set("worker_selector", node_selector(worker));
  set("accelerator", worker.accelerator.empty() ? no_accelerator : quote(worker.accelerator));
  set("gpus", gpus);
  set("ranks", std::max(1, gpus));
  set("reducers", plan.dedicated.pool.dedicated);
  set("reducer_type", type_or(reducer, "REDUCER_MACHINE_TYPE"));
  set("reducer_selector", node_selector(reducer));
  set("cpus", std::max(1, cpus * 7 / 8));  // the rest is left for the node's own daemons
  set("memory_gib", (cpus + 1) / 2);       // a highcpu machine has under 1 GiB a CPU
  return values;
}

// A line whose value comes out empty is left out.
std::string fill(std::string_view example, const Plan& plan) {
  const auto values = values_of(plan);
  std::string text = cat("# From allsum plan: ", printable(describe_advice(plan)), "\n");
  if (plan.worker.name.empty()) text += "# It has one GPU a worker, since no --worker-type was given.\n";
  if (const std::string limit = describe_nccl_limit(plan); !limit.empty()) text += cat("# ", limit, "\n");
  for (const std::string_view line : split_at('\n', config::trim(example))) {
    const size_t marker = line.find(kMarker);
    if (marker == line.npos) {
      text += cat(line, "\n");
    } else if (const auto value = fmt::vformat(line.substr(marker + kMarker.size()), values);
               !value.empty()) {
      const bool has_key = line.find(": ") < marker;  // or else it is an item of a list
      text += cat(line.substr(0, line.find(has_key ? ": " : "- ") + 2), value, "\n");
    }
  }
  return text;
}

// Puts `setting`, a format for the wire's name, before the line that starts with `next`. The examples name no
// wire, so that one which the image sets still holds.
std::string with_wire(std::string_view example, std::string_view next, std::string_view setting,
                      const Plan& plan) {
  std::string text(example);
  if (!plan.workload.is_narrowed()) return text;
  return text.insert(text.find(next), fmt::format(fmt::runtime(setting), name_of(plan.workload.wire)));
}

}  // namespace

std::string to_vertex_job(const Plan& plan) {
  constexpr std::string_view kExample =
#include "deploy/vertex/job.yaml.inc"
      ;
  constexpr std::string_view kSetting = "      env:\n        - name: ALLSUM_WIRE\n          value: {}\n";
  return fill(with_wire(kExample, "      command: [allsum, run", kSetting, plan), plan);
}

std::string to_kubernetes(const Plan& plan) {
  constexpr std::string_view kExamples =
#include "deploy/kubernetes/pool.yaml.inc"
      "---\n"
#include "deploy/kubernetes/job.yaml.inc"
      ;
  constexpr std::string_view kSetting = "            - name: ALLSUM_WIRE\n              value: {}\n";
  return fill(with_wire(kExamples, "            - name: ALLSUM_SERVERS", kSetting, plan), plan);
}

}  // namespace allsum::cli
