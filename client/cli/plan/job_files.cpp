// Fills the holes of templates/, which are fmt's format strings. A user's text goes in only through quote().
#include <fmt/core.h>

#include <algorithm>

#include "client/cli/plan/report.hpp"
#include "common/base/text.hpp"

namespace allsum::cli {
namespace {

using fmt::arg;

constexpr std::string_view kVertexJob =
#include "templates/vertex-job.yaml.in.inc"
    ;
constexpr std::string_view kKubernetesPool =
#include "templates/kubernetes-pool.yaml.in.inc"
    ;
constexpr std::string_view kKubernetesJob =
#include "templates/kubernetes-job.yaml.in.inc"
    ;

std::string type_or(const MachineType& machine, const char* placeholder) {
  return machine.name.empty() ? placeholder : quote(machine.type());
}

std::string node_selector(const MachineType& machine) {
  if (machine.name.empty()) return "";
  return cat("\n      nodeSelector: {node.kubernetes.io/instance-type: ", quote(machine.type()), "}");
}

// A worker that was described only by its rate is taken to have one GPU.
int gpus_of(const MachineType& worker) { return worker.name.empty() ? 1 : worker.gpus; }

std::string heading(const Plan& plan) {
  return cat(
      "# From allsum plan: ", printable(describe_advice(plan)), "\n",
      plan.worker.name.empty() ? "# It has one GPU a worker, since no --worker-type was given.\n" : "");
}

}  // namespace

std::string to_vertex_job(const Plan& plan) {
  const int gpus = gpus_of(plan.worker);
  std::string accelerator = gpus > 0 ? "ACCELERATOR_TYPE" : "ACCELERATOR_TYPE_UNSPECIFIED";
  if (!plan.worker.accelerator.empty()) accelerator = quote(plan.worker.accelerator);
  return heading(plan) +
         fmt::format(
             fmt::runtime(kVertexJob), arg("worker_type", type_or(plan.worker, "WORKER_MACHINE_TYPE")),
             arg("accelerator", accelerator), arg("gpus", gpus), arg("ranks", std::max(1, gpus)),
             arg("other_workers", plan.hardware.workers - 1), arg("reducers", plan.dedicated.pool.dedicated),
             arg("reducer_type", type_or(plan.reducer, "REDUCER_MACHINE_TYPE")), arg("strategy", "STANDARD"));
}

std::string to_kubernetes(const Plan& plan) {
  const int reducers = plan.dedicated.pool.dedicated, gpus = gpus_of(plan.worker);
  const int cpus = plan.reducer.cpus > 0 ? plan.reducer.cpus : 16;
  // An eighth of the CPUs is left for the node's own daemons. A highcpu machine has under 1 GiB a CPU.
  const std::string pool =
      fmt::format(fmt::runtime(kKubernetesPool), arg("reducers", reducers),
                  arg("node_selector", node_selector(plan.reducer)), arg("cpus", std::max(1, cpus * 7 / 8)),
                  arg("memory_gib", (cpus + 1) / 2));
  std::string servers = "allsum-0.allsum";
  for (int i = 1; i < reducers; ++i) servers += cat(",allsum-", i, ".allsum");
  const std::string job =
      fmt::format(fmt::runtime(kKubernetesJob), arg("workers", plan.hardware.workers),
                  arg("node_selector", node_selector(plan.worker)), arg("ranks", std::max(1, gpus)),
                  arg("gpus", gpus), arg("servers", servers));
  return cat(heading(plan), pool, "---\n", job);
}

}  // namespace allsum::cli
