// The job files in deploy/, with a plan's figures in place of their example's.
#include <algorithm>
#include <stdexcept>

#include "client/cli/plan/report.hpp"
#include "common/base/text.hpp"

namespace allsum::cli {
namespace {

using Text = std::string_view;

constexpr Text kVertexJob =
#include "deploy/vertex/job.yaml.inc"
    ;
constexpr Text kKubernetesPool =
#include "deploy/kubernetes/pool.yaml.inc"
    ;
constexpr Text kKubernetesJob =
#include "deploy/kubernetes/job.yaml.inc"
    ;

// Replaces the rest of the line after the next `key`.
struct Edit {
  Text key;
  std::string value;
};

// Edits come in the file's order, so none can match what a user's name has put in.
std::string filled(Text example, const std::vector<Edit>& edits) {
  std::string text;
  for (const Edit& edit : edits) {
    const size_t at = example.find(edit.key);
    if (at == Text::npos) throw std::logic_error(cat("the example job file lacks ", quote(edit.key)));
    text += cat(example.substr(0, at + edit.key.size()), edit.value);
    example.remove_prefix(example.find('\n', at + edit.key.size()));
  }
  return cat(text, example);
}

// Quoted unless YAML is sure to read it as this very text. Its words, such as "no", are all letters.
std::string scalar(const std::string& text) {
  constexpr Text kLetters = "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ";
  const bool plain = text.find_first_of(kLetters) == 0 && text.find_first_not_of(kLetters) != Text::npos &&
                     text.find_first_not_of(cat(kLetters, "0123456789._-")) == Text::npos;
  return plain ? text : quote(text);
}

std::string type_or(const MachineType& machine, const char* placeholder) {
  return machine.name.empty() ? placeholder : scalar(machine.type());
}

std::string node_selector(const MachineType& machine) {
  if (machine.name.empty()) return "";
  return cat("\n      nodeSelector: {node.kubernetes.io/instance-type: ", scalar(machine.type()), "}");
}

// Plain figures do not say how many GPUs a worker has.
int gpus_of(const MachineType& worker) { return worker.name.empty() ? 1 : worker.gpus; }
int ranks_on(const MachineType& worker) { return std::max(1, gpus_of(worker)); }

std::string heading(const Plan& plan) {
  return cat(
      "# From allsum plan: ", printable(describe_advice(plan)), "\n",
      plan.worker.name.empty() ? "# It has one GPU a worker, since no --worker-type was given.\n" : "");
}

}  // namespace

std::string to_vertex_job(const Plan& plan) {
  const MachineType& worker = plan.worker;
  const char* unknown_accelerator = gpus_of(worker) > 0 ? "ACCELERATOR_TYPE" : "ACCELERATOR_TYPE_UNSPECIFIED";
  return heading(plan) +
         filled(kVertexJob,
                {{"machineType: ", type_or(worker, "WORKER_MACHINE_TYPE")},
                 {"acceleratorType: ",
                  worker.accelerator.empty() ? unknown_accelerator : scalar(worker.accelerator)},
                 {"acceleratorCount: ", cat(gpus_of(worker))},
                 {"--nproc-per-node=", cat(ranks_on(worker), ", train.py]")},
                 {"replicaCount: ", cat(plan.hardware.workers - 1)},
                 {"replicaCount: ", cat(plan.dedicated.pool.dedicated)},
                 {"machineType: ", type_or(plan.reducer, "REDUCER_MACHINE_TYPE")},
                 {"# For all pools. ", "The plan's prices are on demand; SPOT asks for spot machines."},
                 {"strategy: ", "STANDARD"}});
}

std::string to_kubernetes(const Plan& plan) {
  const int reducers = plan.dedicated.pool.dedicated;
  std::vector<Edit> pool = {{"replicas: ", cat(reducers)},
                            {"automountServiceAccountToken: ", "false" + node_selector(plan.reducer)}};
  if (const int cpus = plan.reducer.cpus; cpus > 0) {
    // The rest is for the node's own daemons. A highcpu machine has under 1 GiB a CPU.
    const std::string size =
        cat("{cpu: \"", std::max(1, cpus * 7 / 8), "\", memory: ", (cpus + 1) / 2, "Gi}");
    pool.insert(pool.end(), {{"requests: ", size}, {"limits: ", size}});
  }

  std::string servers = "allsum-0.allsum";
  for (int i = 1; i < reducers; ++i) servers += cat(",allsum-", i, ".allsum");
  const std::string workers = cat(plan.hardware.workers);
  const std::vector<Edit> job = {{"# A training job", ", on that pool."},
                                 {"completions: ", workers},
                                 {"parallelism: ", workers},
                                 {"restartPolicy: ", "Never" + node_selector(plan.worker)},
                                 {"--nnodes=", workers},
                                 {"--nproc-per-node=", cat(ranks_on(plan.worker))},
                                 {"ALLSUM_SERVERS\n              value: ", servers},
                                 {"nvidia.com/gpu: ", cat(gpus_of(plan.worker), "}")}};
  return cat(heading(plan), filled(kKubernetesPool, pool), "---\n", filled(kKubernetesJob, job));
}

}  // namespace allsum::cli
