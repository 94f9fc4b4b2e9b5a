#include <memory>
#include <stdexcept>

#include "client/cli/command.hpp"
#include "client/cli/launch/launch.hpp"
#include "client/cli/launch/nccl.hpp"
#include "common/config/launcher.hpp"
#include "proto/limits.hpp"
#include "proto/text.hpp"

namespace allsum::cli {
namespace {

int run(Launch job, const std::vector<std::string>& program) {
  if (program.empty()) throw std::invalid_argument("no program to run; try: allsum run -n 4 -- PROGRAM");
  if (!job.ranks && !pool_is_named()) {
    // No error, since a Slurm batch script has a rank too.
    if (const auto outer = config::placement_from_environment(); outer && outer->world_size > 1) {
      say(proto::cat("this is rank ", outer->rank, " of ", outer->world_size,
                     ", and the other ranks will not find the reducers that it starts; to share a pool, set "
                     "ALLSUM_SERVERS or put `allsum run --` before the launcher"));
    }
  }
  job.variables.merge(nccl_variables());
  job.body = [&program]() -> int { execute(program); };
  return launch(job);
}

}  // namespace

Command run_command() {
  const auto job = std::make_shared<Launch>();
  return {.name = "run",
          .summary = "Run a program with a pool of reducers on this machine.",
          .footer =
              "Examples:\n"
              "  allsum run -n 4 -- ./train\n"
              "  allsum run -- torchrun --nproc-per-node 4 train.py\n"
              "If ALLSUM_SERVERS is set, that pool is used and none is started.",
          .flags = {{"-n,--ranks", "N", "Start N ranks. Without it the program runs once, with no rank",
                     take_integer(job->ranks, 1, proto::kMaxRanks)},
                    {"--reducers", "K", "Reducers to start (2)",
                     take_integer(job->reducers, 1, proto::kMaxReducers)},
                    {"--grace", "TIME", "From SIGTERM to SIGKILL for what still runs when the job ends (10s)",
                     take_with(job->grace, config::parse_duration)}},
          .takes_program = true,
          .run = [job](const std::vector<std::string>& program) { return run(*job, program); }};
}

}  // namespace allsum::cli
