// The settings that a communicator gets from the environment.
#include "client/lib/runtime/runtime_settings.hpp"

#include <sys/wait.h>
#include <unistd.h>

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

TEST_CASE("a forked child numbers its communicators on from its parent's") {
  const test::Environment named = {{"ALLSUM_JOB", "forked"}};
  CHECK(settings_with(named).job == "forked/0.0/0");
  const pid_t child = fork();
  if (child == 0) _exit(settings_with(named).job == "forked/0.0/1" ? 0 : 1);
  int status = -1;
  REQUIRE(waitpid(child, &status, 0) == child);
  CHECK(status == 0);
}
