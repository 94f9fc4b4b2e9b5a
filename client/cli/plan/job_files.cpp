// Job files are the examples in deploy/ with the plan's values. There, a line whose value comes from the plan
// ends in "# plan: FORMAT", where FORMAT is that value as a format string of fmt.
#include <fmt/args.h>
#include <fmt/core.h>

#include <algorithm>
#include <array>

#include "client/cli/command.hpp"
#include "client/cli/input/names.hpp"
#include "client/cli/plan/report.hpp"
#include "common/base/random.hpp"
#include "common/base/text.hpp"
#include "common/config/values.hpp"

namespace allsum::cli {
namespace {

constexpr std::string_view kMarker = "  # plan: ";

std::string type_or(const MachineType& machine, const char* placeholder) {
  return machine.name.empty() ? placeholder : quote(machine.type());
}

std::string node_selector(const MachineType& machine) {
  if (machine.name.empty()) return "";
  const char* spot = machine.cloud == "gcp"   ? R"(, cloud.google.com/gke-spot: "true")"
                     : machine.cloud == "aws" ? ", eks.amazonaws.com/capacityType: SPOT"
                                              : "";
  return cat("{node.kubernetes.io/instance-type: ", quote(machine.type()), machine.is_spot ? spot : "", "}");
}

int gpus_of(const MachineType& worker) {
  return worker.name.empty() ? std::max(1, worker.gpus) : worker.gpus;
}
int ranks_of(const MachineType& worker) { return std::max(1, worker.gpus); }

// What a FORMAT can name. A user's text goes in only through quote().
fmt::dynamic_format_arg_store<fmt::format_context> values_of(const Plan& plan) {
  const MachineType &worker = plan.worker, &reducer = plan.reducer;
  const int gpus = gpus_of(worker), needed = plan.job.reducer_cores;
  const int cpus = reducer.cpus > 0 ? reducer.cpus : std::max(16, needed * 8 / 7 + 1);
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
  set("ranks", ranks_of(worker));
  set("reducers", plan.job_reducers);
  set("reducer_type", type_or(reducer, "REDUCER_MACHINE_TYPE"));
  set("reducer_selector", node_selector(reducer));
  set("cpus", std::max(1, cpus * 7 / 8));  // the rest is left for the node's own daemons
  set("memory_gib", (cpus + 1) / 2);       // a highcpu machine has under 1 GiB a CPU
  set("strategy", worker.is_spot ? "SPOT" : "STANDARD");
  set("token", to_hex(random_value<std::array<uint8_t, 32>>()));
  return values;
}

std::string preface(const Plan& plan) {
  std::vector<std::string> lines = describe_caveats(plan);
  if (plan.advises_pool()) lines.insert(lines.begin(), describe_advice(plan));
  lines[0].insert(0, "From allsum plan: ");
  if (plan.worker.name.empty() && plan.worker.gpus == 0)
    lines.emplace_back("It has one GPU a worker, since neither --worker-type nor --worker-gpus was given.");
  if (plan.reducer.is_spot)
    lines.push_back(cat("The prices are for spot ", plan.worker.is_spot ? "machines." : "reducers."));
  std::string text;
  for (const std::string& line : lines) text += cat("# ", printable(line), "\n");
  return text;
}

// A line whose value comes out empty is left out.
std::string fill(std::string_view example, const Plan& plan) {
  const auto values = values_of(plan);
  std::string text = preface(plan);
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

// The variables that put the workers on the plan's route, each as `format` has its name and value. The
// examples set none of them, so that one which the image sets still holds.
std::string settings(const Plan& plan, std::string_view format) {
  std::string text;
  const auto set = [&](std::string_view name, std::string_view value) {
    text += fmt::format(fmt::runtime(format), name, value);
  };
  if (!plan.job.pool.is_ring() && plan.workload.is_narrowed())
    set("ALLSUM_WIRE", name_of(plan.workload.wire));
  if (!plan.has_own_reducers) set("ALLSUM_OWN_REDUCER", "0");
  // This is NCCL's default. Naming it keeps `allsum run` from putting TCP in the place of a faster network.
  if (plan.job.pool.is_ring() && !plan.worker.fabric.empty()) set("NCCL_NET_PLUGIN", "libnccl-net.so");
  return text;
}

// Replaces all from `first` up to `next`.
void replace_part(std::string& text, std::string_view first, std::string_view next, std::string_view with) {
  const size_t start = text.find(first);
  text.replace(start, text.find(next, start) - start, with);
}

std::string sbatch_lines(const Plan& plan) {
  // A type is paid for whole. Otherwise a task gets what allsum needs, and one core more.
  const auto cpus_each = [](const MachineType& machine, int needed, int tasks) {
    return machine.cpus > 0 ? std::max(1, machine.cpus / tasks) : (needed + tasks - 1) / tasks + 1;
  };
  const int ranks = ranks_of(plan.worker), gpus = gpus_of(plan.worker);
  std::string workers = cat("#SBATCH --job-name=train --partition=gpu --nodes=", plan.hardware.workers,
                            " --ntasks-per-node=", ranks, gpus > 0 ? cat(" --gpus-per-node=", gpus) : "",
                            " --cpus-per-task=", cpus_each(plan.worker, plan.job.worker_cores, ranks), "\n");
  if (plan.job_reducers == 0) return workers;
  return cat(workers, "#SBATCH hetjob\n#SBATCH --partition=cpu --nodes=", plan.job_reducers,
             " --ntasks-per-node=1 --cpus-per-task=", cpus_each(plan.reducer, plan.job.reducer_cores, 1),
             " --no-kill\n");
}

}  // namespace

std::string to_vertex_job(const Plan& plan) {
  for (const MachineType* machine : {&plan.worker, &plan.reducer}) {
    require(machine->cloud != "aws", "Vertex AI has no ", machine->name,
            ", which is on AWS; use --emit kubernetes or --emit slurm");
  }
  require(plan.worker.is_spot == plan.reducer.is_spot,
          "Vertex AI rents all pools on spot or none, so give --spot in place of --spot-reducers");
  std::string text =
#include "deploy/vertex/job.yaml.inc"
      ;
  replace_part(text, "# This file does not load", "# Replace", "");
  if (plan.job_reducers == 0) replace_part(text, "  # Pool 2", "\n# An account", "");
  text.insert(text.find("      command: [allsum"),
              settings(plan, "        - name: {}\n          value: \"{}\"\n"));
  return fill(text, plan);
}

std::string to_kubernetes(const Plan& plan) {
  constexpr std::string_view kPool =
#include "deploy/kubernetes/pool.yaml.inc"
      ;
  std::string job =
#include "deploy/kubernetes/job.yaml.inc"
      ;
  constexpr std::string_view kNext = "            - name: JOB_NAME";
  if (plan.job_reducers == 0) {
    replace_part(job, "# A training job", "apiVersion", "");
    replace_part(job, "            - name: ALLSUM_SERVERS", kNext, "");
    replace_part(job, "[allsum, run", ", --]", R"([allsum, run, --reducers, "0")");
  }
  job.insert(job.find(kNext), settings(plan, "            - name: {}\n              value: \"{}\"\n"));
  return fill(plan.job_reducers == 0 ? job : cat(kPool, "---\n", job), plan);
}

std::string to_slurm_job(const Plan& plan) {
  std::string text =
#include "deploy/slurm/job.sbatch.inc"
      ;
  constexpr std::string_view kStart = "set -euo pipefail\n";
  constexpr std::string_view kUsage =
      "# Name your own partitions. Each task is one rank:\n#   sbatch job.sbatch python train.py "
      "ARGUMENT...\n";
  text.insert(text.find(kStart) + kStart.size(), settings(plan, "export {}={}\n"));
  replace_part(text, "\n", kStart, cat("\n", preface(plan), kUsage, sbatch_lines(plan)));
  return text;
}

}  // namespace allsum::cli
