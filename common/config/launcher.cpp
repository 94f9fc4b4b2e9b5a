#include "common/config/launcher.hpp"

#include <unistd.h>

#include <algorithm>
#include <array>
#include <cstdlib>
#include <sstream>
#include <stdexcept>
#include <utility>

#include "common/base/text.hpp"
#include "common/config/environment.hpp"
#include "common/config/job_name.hpp"
#include "common/config/settings.hpp"
#include "common/config/values.hpp"
#include "proto/limits.hpp"

namespace allsum::config {
namespace {

namespace fs = std::filesystem;

bool are_equal(const char* one, const char* other) {
  return variable(one) && variable(one) == variable(other);
}

bool is_on_one_node() {
  return variable("GROUP_WORLD_SIZE") == "1" || are_equal("LOCAL_WORLD_SIZE", "WORLD_SIZE");
}

// Whether one srun started all ranks. A step of one task does not count, since each rank may have its own.
bool is_one_slurm_step() {
  const auto tasks = variable(variable("SLURM_STEP_NUM_TASKS") ? "SLURM_STEP_NUM_TASKS" : "SLURM_NTASKS");
  if (!variable("SLURM_STEP_ID") || !tasks || tasks == "1" || variable("OMPI_COMM_WORLD_RANK")) return false;
  return !variable("WORLD_SIZE") || variable("WORLD_SIZE") == tasks;
}

std::optional<std::string> master_label() {
  const auto host = variable("MASTER_ADDR");
  const auto port = variable("MASTER_PORT");
  return host && port ? std::optional(cat("master-", *host, ":", *port)) : std::nullopt;
}

// For ranks that come from RANK and WORLD_SIZE. An outer launcher may have started a separate job of this
// kind on each node, so its id alone does not tell the jobs apart.
void add_inner_launch(JobName& name) {
  if (const auto master = master_label()) {
    if (name.label() != *master) name.add("master", *master);
    name.add_scope_of(*variable("MASTER_ADDR"));
  }
  if (is_on_one_node()) name.add_this_host();
}

// An --rdzv-id is often reused, so the master's address is added: two launches cannot both listen there. The
// ids of outer launchers are left out, since each node's torchrun may have an srun or a Slurm job of its own.
std::optional<JobName> name_under_torchrun(const fs::path& root) {
  const auto run = variable("TORCHELASTIC_RUN_ID");
  const auto master = master_label();
  // "none" is what torchrun gives every job that was started without --rdzv-id.
  if (!run || (run == "none" && !master)) return std::nullopt;
  JobName name(run == "none" ? *master : "torchrun-" + *run, root);
  add_inner_launch(name);
  name.add_variable("SLURM_CLUSTER_NAME");
  return name;
}

std::optional<JobName> name_under_mpirun(const fs::path& root) {
  // Open MPI's job ids have only 16 bits that vary between launches; this key is random for each.
  const auto key = variable("OMPI_MCA_orte_precondition_transports");
  const auto id = key ? key : variable("PMIX_NAMESPACE");
  if (!variable("OMPI_COMM_WORLD_RANK") || !id) return std::nullopt;
  JobName name("mpi-" + *id, root);
  if (variable("WORLD_SIZE")) add_inner_launch(name);
  if (key) return name;
  // Open MPI 5's id is made of mpirun's host name and process id, which containers and cloned VMs repeat.
  if (are_equal("OMPI_COMM_WORLD_LOCAL_SIZE", "OMPI_COMM_WORLD_SIZE")) name.add_this_host();
  name.add_variable("SLURM_CLUSTER_NAME");
  name.add_variable("SLURM_JOB_ID");
  return name;
}

// Without torchrun nothing need listen at the master's address, so two Slurm jobs may have the same.
std::optional<JobName> name_by_master(const fs::path& root) {
  const auto master = master_label();
  if (!master) return std::nullopt;
  JobName name(*master, root);
  add_inner_launch(name);
  name.add_variable("SLURM_CLUSTER_NAME");
  name.add_variable("SLURM_JOB_ID");
  return name;
}

std::optional<JobName> name_by_slurm_step(const fs::path& root) {
  const auto id = variable("SLURM_JOB_ID");
  if (!id) return std::nullopt;
  JobName name(cat("slurm-", *id, ".", variable("SLURM_STEP_ID").value_or("batch")), root);
  if (variable("WORLD_SIZE")) add_inner_launch(name);
  name.add_variable("SLURM_CLUSTER_NAME");
  name.add_variable("MASTER_PORT");        // each task may start ranks of several jobs
  name.add_variable("SLURM_SUBMIT_HOST");  // many clusters keep the default cluster name
  return name;
}

// SLURM_STEP_TASKS_PER_NODE reads like "8(x4),2": eight tasks on each of four nodes, and then two on one.
std::optional<std::string> slurm_tasks_on_this_node() {
  long node = std::strtol(variable("SLURM_NODEID").value_or("0").c_str(), nullptr, 10);
  std::istringstream list(variable("SLURM_STEP_TASKS_PER_NODE").value_or(""));
  for (std::string entry; std::getline(list, entry, ',');) {
    const size_t repeat = entry.find("(x");
    node -= repeat == std::string::npos ? 1 : std::strtol(&entry[repeat + 2], nullptr, 10);
    if (node < 0) return entry.substr(0, repeat);
  }
  return std::nullopt;
}

}  // namespace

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

Placement resolve_placement(Placement given, std::optional<Placement> last_resort) {
  if (given.rank == -1 || given.world_size == 0) {
    auto found = placement_from_environment();
    if (!found) found = last_resort;
    if (!found) {
      throw std::invalid_argument(
          cat(variable("WORLD_SIZE") ? "RANK is" : "RANK and WORLD_SIZE are",
              " not set; start this program with `allsum run -n N --`, torchrun, mpirun or srun"));
    }
    if (given.rank == -1) given.rank = found->rank;
    if (given.world_size == 0) given.world_size = found->world_size;
  }
  parse_integer("the world size", cat(given.world_size), 1, proto::kMaxRanks);
  if (given.rank < 0 || given.rank >= given.world_size)
    throw std::invalid_argument(cat("rank ", given.rank, " is not in a world of ", given.world_size));
  return given;
}

std::map<std::string, std::string> missing_rank_variables() {
  const bool is_mpi = variable("OMPI_COMM_WORLD_RANK").has_value();
  const auto rank = variable(is_mpi ? "OMPI_COMM_WORLD_RANK" : "SLURM_PROCID");
  const auto size = variable(is_mpi ? "OMPI_COMM_WORLD_SIZE" : "SLURM_STEP_NUM_TASKS");
  // A RANK would mislead the ranks of an srun or mpirun further in. So a batch script, which has no step, and
  // a shell under `srun --pty` get none, and a lone task gets one only if a master shows that it is wanted.
  if (!rank || !size || isatty(STDIN_FILENO) != 0 || (size == "1" && !variable("MASTER_ADDR"))) return {};
  if (variable("RANK").value_or(*rank) != rank || variable("WORLD_SIZE").value_or(*size) != size) return {};

  std::map<std::string, std::string> missing;
  const auto offer = [&missing](const char* name, const std::optional<std::string>& value) {
    if (value && !variable(name)) missing[name] = *value;
  };
  offer("RANK", rank);
  offer("WORLD_SIZE", size);
  offer("LOCAL_RANK", variable(is_mpi ? "OMPI_COMM_WORLD_LOCAL_RANK" : "SLURM_LOCALID"));
  offer("LOCAL_WORLD_SIZE", is_mpi ? variable("OMPI_COMM_WORLD_LOCAL_SIZE") : slurm_tasks_on_this_node());
  return missing;
}

std::optional<std::string> job_from_environment(const fs::path& root) {
  if (auto job = kSettings.job.text()) return job;
  std::optional<JobName> name = name_under_torchrun(root);
  if (!name) name = name_under_mpirun(root);
  if (!name && is_one_slurm_step()) name = name_by_slurm_step(root);
  if (!name) name = name_by_master(root);
  if (!name) name = name_by_slurm_step(root);
  return name ? std::optional(name->text()) : std::nullopt;
}

int local_rank() {
  for (const char* name : {"LOCAL_RANK", "OMPI_COMM_WORLD_LOCAL_RANK", "SLURM_LOCALID"}) {
    if (const auto text = variable(name))
      return static_cast<int>(parse_integer(name, *text, 0, proto::kMaxRanks - 1));
  }
  return 0;
}

size_t ranks_on_this_host() {
  for (const auto& text :
       {variable("LOCAL_WORLD_SIZE"), variable("OMPI_COMM_WORLD_LOCAL_SIZE"), slurm_tasks_on_this_node()}) {
    if (text) return std::max(1L, std::strtol(text->c_str(), nullptr, 10));
  }
  return 1;
}

std::string restarts_from_environment() {
  // Each node's torchrun counts only the failures that it saw itself, so several nodes need not agree.
  const bool on_one_node = variable("GROUP_WORLD_SIZE").value_or("1") == "1";
  return cat(variable("SLURM_RESTART_COUNT").value_or("0"), ".",
             on_one_node ? variable("TORCHELASTIC_RESTART_COUNT").value_or("0") : "0");
}

}  // namespace allsum::config
