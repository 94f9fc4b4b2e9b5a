// The settings that a communicator gets from the environment.
#include "client/lib/runtime/runtime_settings.hpp"

#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

#include "client/lib/runtime/lane_claim.hpp"
#include "common/config/launcher.hpp"
#include "tests/support/catch.hpp"
#include "tests/support/process.hpp"

using namespace allsum;
using namespace std::chrono_literals;

namespace {

client::RuntimeSettings settings_with(test::Environment variables) {
  variables.insert(
      {{"ALLSUM_SERVERS", "127.0.0.1"}, {"ALLSUM_JOB", "j"}, {"RANK", "0"}, {"WORLD_SIZE", "1"}});
  const test::ScopedEnvironment scope(variables);
  return client::read_runtime_settings(ALLSUM_OPTIONS_INIT);
}

}  // namespace

TEST_CASE("a host may be silent for a minute or as long as a reducer, whatever the timeout") {
  CHECK(settings_with({}).host_silence == 60s);
  CHECK(settings_with({{"ALLSUM_TIMEOUT", "20"}}).host_silence == 60s);
  CHECK(settings_with({{"ALLSUM_SILENCE", "2m"}}).host_silence == 120s);
  CHECK(settings_with({{"ALLSUM_SILENCE", "2m"}, {"ALLSUM_TIMEOUT", "20"}}).host_silence == 120s);
  CHECK(settings_with({{"ALLSUM_HOST_SILENCE", "1"}}).host_silence == 1s);
}

TEST_CASE("a rank takes its share of the host's cores") {
  const char* variable =
      GENERATE("LOCAL_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE", "SLURM_STEP_TASKS_PER_NODE");
  const test::ScopedEnvironment scope(test::Environment{{variable, variable[0] == 'S' ? "8(x4),2" : "8"}});
  CHECK(config::ranks_on_this_host() == 8);
  const auto online = static_cast<size_t>(sysconf(_SC_NPROCESSORS_ONLN));
  CHECK(config::share_of_cpus(online, "/nowhere") == 1);
  CHECK(config::share_of_cpus(2 * online, "/nowhere") == 1);
}

TEST_CASE("under srun a host has the ranks of its own node, and not those of the first") {
  const auto ranks_on = [](const char* node) {
    const test::ScopedEnvironment scope(
        test::Environment{{"SLURM_STEP_TASKS_PER_NODE", "8(x4),2"}, {"SLURM_NODEID", node}});
    return config::ranks_on_this_host();
  };
  CHECK(ranks_on("3") == 8);
  CHECK(ranks_on("4") == 2);
}

TEST_CASE("a process's further lanes stay within a quarter of its descriptors") {
  rlimit before{};
  getrlimit(RLIMIT_NOFILE, &before);
  const rlimit usual{1024, before.rlim_max};
  REQUIRE(setrlimit(RLIMIT_NOFILE, &usual) == 0);
  client::LaneClaim second;
  {
    client::LaneClaim first;
    CHECK(first.raise(20, 1, 8) == 8);
    CHECK(second.raise(20, 1, 8) == 6);
    CHECK(first.raise(20, 8, 12) == 8);
    CHECK(second.raise(20, 7, 8) == 7);  // another rank has asked for those
  }
  CHECK(second.raise(20, 7, 12) == 12);
  setrlimit(RLIMIT_NOFILE, &before);
}

TEST_CASE("a forked child numbers its communicators on from its parent's") {
  const test::Environment named = {{"ALLSUM_JOB", "forked"}};
  CHECK(settings_with(named).job == "forked/0.0/0");
  const pid_t child = fork();
  if (child == 0) _exit(settings_with(named).job == "forked/0.0/1" ? 0 : 1);
  int status = -1;
  REQUIRE(waitpid(child, &status, 0) == child);
  CHECK(status == 0);
}
