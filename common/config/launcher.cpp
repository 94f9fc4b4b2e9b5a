#include "common/config/launcher.hpp"

#include <array>
#include <stdexcept>
#include <utility>

#include "common/config/environment.hpp"
#include "common/config/values.hpp"
#include "proto/limits.hpp"
#include "proto/text.hpp"

namespace allsum::config {

using proto::cat;

std::optional<Placement> placement_from_environment() {
  // Innermost launcher first: torchrun may run under mpirun, and either under Slurm.
  constexpr std::array<std::pair<const char*, const char*>, 4> kVariables = {{
      {"RANK", "WORLD_SIZE"},
      {"OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"},
      {"SLURM_PROCID", "SLURM_STEP_NUM_TASKS"},
      {"SLURM_PROCID", "SLURM_NTASKS"},
  }};
  if (variable("RANK") && !variable("WORLD_SIZE"))
    throw std::invalid_argument("RANK is set, but WORLD_SIZE is not");
  for (const auto& [rank_name, size_name] : kVariables) {
    const auto rank = variable(rank_name);
    const auto size = variable(size_name);
    if (!rank || !size) continue;
    const int64_t world_size = parse_integer(size_name, *size, 1, proto::kMaxRanks);
    return Placement{static_cast<int>(parse_integer(rank_name, *rank, 0, world_size - 1)),
                     static_cast<int>(world_size)};
  }
  return std::nullopt;
}

std::optional<std::string> job_from_environment() {
  if (auto job = variable("ALLSUM_JOB")) return job;
  // "none" is what torchrun gives every job that was started without --rdzv-id.
  const auto run = variable("TORCHELASTIC_RUN_ID");
  if (run && *run != "none") return "torchrun-" + *run;

  std::optional<std::string> master;
  const auto address = variable("MASTER_ADDR");
  const auto port = variable("MASTER_PORT");
  if (address && port) master = cat("master-", *address, ":", *port);
  // Under torchrun the outer launchers' ids may differ from node to node.
  if (run && master) return master;

  if (variable("OMPI_COMM_WORLD_RANK")) {
    // Open MPI's job ids have only 16 bits that vary between launches; this key is random for each.
    for (const char* name : {"OMPI_MCA_orte_precondition_transports", "PMIX_NAMESPACE"}) {
      if (const auto id = variable(name)) return "mpi-" + *id;
    }
  }
  if (master) return master;
  if (const auto id = variable("SLURM_JOB_ID")) {
    return cat("slurm-", *id, ".", variable("SLURM_STEP_ID").value_or("batch"));
  }
  return std::nullopt;
}

std::string restarts_from_environment() {
  // Each node's torchrun counts only the failures that it saw itself, so several nodes need not agree.
  const bool on_one_node = variable("GROUP_WORLD_SIZE").value_or("1") == "1";
  return cat(variable("SLURM_RESTART_COUNT").value_or("0"), ".",
             on_one_node ? variable("TORCHELASTIC_RESTART_COUNT").value_or("0") : "0");
}

}  // namespace allsum::config
