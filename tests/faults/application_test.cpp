// The library inside an application that does awkward things. awkward_app.cpp has the scenarios.
#include <csignal>

#include "tests/faults/fixtures.hpp"
#include "tests/support/catch.hpp"

using namespace allsum;
using namespace allsum::test;

namespace {

std::deque<Process> start_pair(const std::vector<std::string>& command, const std::string& servers,
                               const Environment& extra = {}) {
  const std::string job = unique_job();
  std::deque<Process> apps;
  for (const int rank : {0, 1}) apps.emplace_back(command, rank_environment(servers, job, rank, 2, extra));
  return apps;
}

std::vector<std::string> app(const std::string& scenario) { return {built("bin/awkward-app"), scenario}; }

// A forked child has none of its parent's threads, so LeakSanitizer takes what they hold for lost.
Environment without_leak_check() { return {{"LSAN_OPTIONS", "detect_leaks=0"}}; }

void check_ends_well(Process& process) {
  const int status = process.wait();
  INFO(process.out() << process.err());
  CHECK(status == 0);
}

// Rank 0 is an awkward-app, and rank 1 is here.
struct MixedJob {
  MixedJob(const std::string& scenario, const std::string& servers, const Environment& extra = {})
      : rank0(app(scenario), rank_environment(servers, job, 0, 2, extra)),
        rank1(join_with(rank_environment(servers, job, 1, 2))) {}

  std::string job = unique_job();
  Process rank0;
  Communicator rank1;
};

}  // namespace

TEST_CASE("an application forks, spawns, flushes subnormals, or destroys its communicator after main") {
  const std::string scenario = GENERATE("fork", "flush-to-zero", "destroy-after-main");
  CAPTURE(scenario);
  // OpenSSL has an exit hook of its own.
  const ScopedEnvironment secure({{"ALLSUM_TOKEN", "secret"}, {"ALLSUM_ENCRYPT", "1"}});
  const Pool pool(2);
  for (Process& process :
       start_pair(app(scenario), pool.servers(), scenario == "fork" ? without_leak_check() : Environment{})) {
    check_ends_well(process);
    CHECK_THAT(process.err(), !Has("allsum"));
  }
}

// ThreadSanitizer does not allow new threads in the child of a process that has several.
#ifndef __SANITIZE_THREAD__
TEST_CASE("a forked child makes a communicator of its own, wherever the log callback was at the fork") {
  const std::string scenario =
      GENERATE("use-in-forked-child", "fork-beside-blocked-callback", "fork-in-callback");
  CAPTURE(scenario);
  const Pool pool(2);
  for (Process& process : start_pair(app(scenario), pool.servers(), without_leak_check()))
    check_ends_well(process);
}
#endif

TEST_CASE(
    "a failover does not hurt or block an application, whatever it did with its signals and descriptors") {
  const std::string scenario = GENERATE("take-signals", "keep-default-signals", "close-standard-descriptors",
                                        "fill-stderr", "break-stderr", "forbid-socket-options");
  CAPTURE(scenario);
  // OpenSSL writes to sockets in its own way, which can raise SIGPIPE.
  const Environment secure = {{"ALLSUM_TOKEN", "secret"}, {"ALLSUM_ENCRYPT", "1"}};
  Pool pool(2, {}, secure);
  auto apps = start_pair(app(scenario), pool.servers(), secure);
  for (Process& process : apps) process.wait_for_output("ready");
  pool[0].kill();
  for (Process& process : apps) check_ends_well(process);
}

TEST_CASE("an application that exits without destroying stays until a slower rank has its result") {
  RelayedPool pool(2);
  MixedJob job("exit-after-calling", pool.servers());
  pool.block({.rank = 1, .lanes_only = true});
  CheckedCall call(job.rank1, InputTable(2), {5000});
  wait_until("rank 0 to be exiting", [&] { return pool.relay(0).has_seen_closing(); });
  CHECK(job.rank0.running());
  // What the reducers held is lost, so the result can only come from the exiting process.
  pool[0].kill();
  wait_until("the failover", [&] { return job.rank1.counters().failovers == 1; });
  pool.relay(1).unblock();
  CHECK(call.finish().empty());
  check_ends_well(job.rank0);
}

TEST_CASE("an application that exits with a call in flight is not held up, and the others are told") {
  const Pool pool(2);
  MixedJob job("exit-while-calling", pool.servers());
  CHECK(CheckedCall(job.rank1, InputTable(2), {5000}).finish().empty());
  check_ends_well(job.rank0);
  CHECK_THROWS_WITH(job.rank1.barrier(), Has("rank 0") && Has("exiting"));
}

TEST_CASE("a worker that dies idle, or while it alone holds a result, is named") {
  const std::string scenario = GENERATE("die-before-calling", "die-after-calling");
  CAPTURE(scenario);
  RelayedPool pool(2);
  pool.block({.rank = 1, .lanes_only = true});
  const Outcome outcome = outcome_of([&] {
    MixedJob job(scenario, pool.servers());
    CheckedCall(job.rank1, InputTable(2), {5000}).finish();
  });
  CHECK(outcome.status == ALLSUM_PEER_LOST);
  CHECK_THAT(outcome.error, Has("rank 0"));
}

TEST_CASE("a forked child does not keep a dead worker's connections alive") {
  const Pool pool(2);
  MixedJob job("die-leaving-a-child", pool.servers(), {{"ALLSUM_SILENCE", "5m"}});
  job.rank0.wait();
  CHECK_THROWS_WITH(job.rank1.barrier(), Has("lost rank 0: the process has ended"));
  CHECK(kill(std::stoi(job.rank0.out()), SIGKILL) == 0);
}

TEST_CASE("an application whose resolver takes longer than the silence limit still finds its reducer") {
  const Reducer reducer;
  const std::string by_name = "localhost" + reducer.address().substr(reducer.address().find(':'));
  const Environment settings = {{"ALLSUM_SILENCE", "2"}, {"ALLSUM_TIMEOUT", "60"}};
  for (Process& process : start_pair(app("resolve-slowly"), by_name, settings)) check_ends_well(process);
}

TEST_CASE("an application unloads the library with a communicator open, and loads it again") {
  const Pool pool(1);
  for (Process& process : start_pair({built("bin/unloading-app"), built("lib/liballsum.so")}, pool.servers()))
    check_ends_well(process);
}

// UBSan needs descriptors of its own to check an exception's type.
#ifndef __SANITIZE_ADDRESS__
TEST_CASE("an application that is out of descriptors is told so") {
  const Pool pool(2);
  Process process(app("run-out-of-descriptors"), rank_environment(pool.servers(), unique_job(), 0, 1));
  check_ends_well(process);
}
#endif
