#include <filesystem>
#include <memory>
#include <stdexcept>

#include "client/cli/command.hpp"
#include "client/cli/launch/launch.hpp"
#include "client/cli/status/gain.hpp"
#include "common/config/environment.hpp"
#include "common/config/launcher.hpp"
#include "common/config/machine.hpp"
#include "proto/limits.hpp"

namespace allsum::cli {
namespace {

constexpr const char* kGpuQueues = "CUDA_DEVICE_MAX_CONNECTIONS";

// Warns if this command, about to start a pool on loopback, is one of several ranks of another launcher.
void check_for_other_ranks(bool colocate) {
  const auto outer = config::placement_from_environment();
  if (!outer || outer->world_size == 1) return;
  const std::string place = cat("this is rank ", outer->rank, " of ", outer->world_size);
  require(!colocate, place, ", so --colocate needs the workers' machines in ALLSUM_SERVERS");
  // Only a warning, since a Slurm batch script has a rank too.
  say(place +
      ", and the other ranks will not find the reducers that it starts; to share a pool, set ALLSUM_SERVERS "
      "or put `allsum run --` before the launcher");
}

// Warns if -n is used under another launcher's ranks. Rank 0 is not warned, since a Slurm batch script is
// rank 0 too.
void check_for_other_jobs() {
  std::optional<config::Placement> outer;
  try {
    outer = config::placement_from_environment();
  } catch (const std::invalid_argument&) {
    return;  // -n replaces these variables anyway
  }
  if (!outer || outer->rank == 0) return;
  say(cat("this is rank ", outer->rank, " of ", outer->world_size,
          ", but -n starts a separate job on each; for one job, leave the ranks to the launcher"));
}

// These pass our environment on, so all their ranks would have one RANK. It is not enough that a batch script
// has no step, since it inherits the variables of a step that submitted it.
bool is_srun_or_mpirun(const std::filesystem::path& program) {
  return program.stem() == "srun" || program.stem() == "mpirun" || program.stem() == "mpiexec";
}

void say_gain(const Launch& job, const proto::Usage& usage) {
  const std::optional<Gain> gain = estimate_gain(usage);
  // Where a launcher starts this command for each rank, it sees only a share, and rank 0's is enough.
  const bool is_share = !job.ranks && !job.machine && config::ranks_on_this_host() > 1;
  if (!gain || (is_share && config::placement_from_environment().value_or(config::Placement()).rank != 0))
    return;
  say(cat(is_share ? "this rank's share of the " : "", describe(*gain)), Severity::kInfo);
}

int run(Launch job, bool colocate, const std::vector<std::string>& program) {
  require(!program.empty(), "no program to run; try: allsum run -n 4 -- PROGRAM");
  job.body = [&program]() -> int { execute(program); };
  if (const auto cluster = config::cluster_from_environment()) {
    set_up_replica(*cluster, colocate, program, job);
  } else if (!pool_is_named()) {
    require(!colocate || job.reducers != 0, "--colocate needs a reducer, but --reducers is 0");
    if (!job.ranks && job.reducers != 0) check_for_other_ranks(colocate);
    if (colocate && !job.reducers) job.reducers = 1;
  } else if (colocate) {
    job.colocated = entries_on_this_machine();
  }
  if (job.ranks && !job.machine) check_for_other_jobs();
  if (!job.ranks && !job.machine && !is_srun_or_mpirun(program[0])) {
    for (const auto& [name, value] : config::missing_rank_variables()) job.variables[name] = value;
  }
  job.may_span_hosts = job.machine ? job.machine->world_size > 1 : !job.ranks;
  job.variables.merge(nccl_variables());
  // A stream that waits for the network holds up all that share its hardware queue, and the default is 8
  // queues.
  if (!config::variable(kGpuQueues)) job.variables[kGpuQueues] = "32";
  config::raise_descriptor_limit();  // each communicator has two connections or more to every reducer
  const bool has_pool = pool_is_named() || (!job.machine && job.reducers != 0);
  job.after_success = [&](const Supervisor& supervisor) {
    if (!supervisor.is_pool_surely_unused()) return say_gain(job, supervisor.usage());
    if (has_pool) say("the job's processes on this machine sent nothing to the reducers");
  };
  return launch(job);
}

}  // namespace

Command run_command() {
  const auto job = std::make_shared<Launch>();
  job->after_failure = AfterFailure::kEndUnlessRegrouping;
  const auto colocate = std::make_shared<bool>();
  return {
      .name = "run",
      .summary = "Run a program with a pool of reducers, on this machine or on a cluster.",
      .footer =
          "Examples:\n"
          "  allsum run -n 4 -- ./train\n"
          "  allsum run -- torchrun --nproc-per-node 4 train.py\n"
          "  srun allsum run -- python train.py\n"
          "If ALLSUM_SERVERS is set, that pool is used and none is started.\n"
          "Under srun or mpirun it sets RANK, WORLD_SIZE, LOCAL_RANK and LOCAL_WORLD_SIZE, if you have not.\n"
          "All ranks share its output, and the first reads its input. Only they can join a pool that it "
          "starts.\n"
          "On Vertex AI it finds the pool, and this machine's place in the job, in CLUSTER_SPEC.",
      .flags =
          {{"-n,--ranks", "N", "Start N ranks. Without it the program runs once",
            take_integer(job->ranks, 1, proto::kMaxRanks)},
           {"--reducers", "K", "Reducers to start (2). With 0 the job has no pool",
            take_integer(job->reducers, 0, proto::kMaxReducers)},
           {"--colocate", "",
            "Run a reducer on each worker's machine: those of CLUSTER_SPEC, or that ALLSUM_SERVERS lists",
            turn_on(*colocate)},
           {"--grace", "TIME", "For ranks to regroup after a failure, and then from SIGTERM to SIGKILL (10s)",
            take_with(job->grace, config::parse_duration)},
           {"--keep-going", "", "Never end the other ranks when one fails. A job that regroups needs no flag",
            [job](std::string_view, std::string_view) { job->after_failure = AfterFailure::kKeepGoing; }}},
      .takes_program = true,
      .run = [job, colocate](const std::vector<std::string>& program) {
        return run(*job, *colocate, program);
      }};
}

}  // namespace allsum::cli
