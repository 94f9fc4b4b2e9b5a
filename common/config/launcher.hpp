// What torchrun, mpirun, srun and their like tell a process about its job.
#pragma once

#include <filesystem>
#include <map>
#include <optional>
#include <string>

namespace allsum::config {

struct Placement {
  int rank = 0;
  int world_size = 0;
};

// Nothing if no launcher set a rank. Throws std::invalid_argument, naming the variable, on a bad value.
std::optional<Placement> placement_from_environment();

// Checks the two fields of allsum_options. A rank of -1 or a world size of 0 comes from the launcher, or if
// there is none from `last_resort`.
Placement resolve_placement(Placement given, std::optional<Placement> last_resort = {});

// This process's number among those that a launcher started on this host, or 0.
int local_rank();

// How many ranks the launcher has started on this host; 1 if it does not say.
size_t ranks_on_this_host();

// Those of RANK, WORLD_SIZE, LOCAL_RANK and LOCAL_WORLD_SIZE that are unset, if srun or mpirun has started
// this process as a rank. PyTorch reads only these. Empty if the user has numbered the ranks in another way.
std::map<std::string, std::string> missing_rank_variables();

// ALLSUM_JOB, or else a name made of what tells this launch from others. `root` is as for JobName.
std::optional<std::string> job_from_environment(const std::filesystem::path& root = "/");

// The launcher's restart counts. In a job's name they keep a relaunch apart from the last run's ranks.
std::string restarts_from_environment();

}  // namespace allsum::config
