// What a job waits out: ranks that are stopped or slow to come, and reducers that will not have it.
#include <csignal>

#include "tests/faults/fixtures.hpp"
#include "tests/support/catch.hpp"

using namespace allsum;
using namespace allsum::test;

namespace {

// A job of three whose rank 2 has just been stopped.
std::deque<WorkerProcess> job_with_stopped_rank(const Pool& pool, Environment settings = {}) {
  settings.insert({{"ALLSUM_SILENCE", "2"}, {"ALLSUM_HOST_SILENCE", "2"}});
  auto workers = start_workers(pool.servers(), unique_job(), 3, settings);
  workers[2].signal(SIGSTOP);
  return workers;
}

}  // namespace

TEST_CASE("a stopped rank is named and waited for, for longer than a host may be silent") {
  const bool loses_reducer = GENERATE(false, true);
  CAPTURE(loses_reducer);
  Pool pool(2);
  auto workers = job_with_stopped_rank(pool);
  for (const int rank : {0, 1}) workers[rank].wait_for_output("rank 2, whose process seems to be stopped");
  if (loses_reducer) pool[0].kill();
  sleep_for(7);  // past the time for which a reducer keeps a silent host's connection
  workers[2].signal(SIGCONT);
  workers[0].signal(SIGUSR1);
  for (Process& worker : workers) CHECK(worker.wait() == 0);
  CHECK(std::ranges::count(workers[0].err(), '\n') == (loses_reducer ? 2 : 1));
}

TEST_CASE("a rank that stays stopped is named at the call's timeout, and learns why when it goes on") {
  Pool pool(2);
  auto workers = job_with_stopped_rank(pool, {{"ALLSUM_TIMEOUT", "6"}});
  workers[0].wait();
  workers[1].wait();
  workers[2].signal(SIGCONT);
  for (Process& worker : workers) {
    CHECK(worker.wait() == 3);
    CHECK_THAT(worker.err(), Has("timed out: call") && Has("still waiting for rank 2, whose process seems"));
  }
}

TEST_CASE("a stopped rank that is then killed is reported as ended") {
  Pool pool(2);
  auto workers = job_with_stopped_rank(pool, {{"ALLSUM_HOST_SILENCE", "1h"}});
  workers[0].wait_for_output("seems to be stopped");
  workers[2].signal(SIGKILL);
  CHECK(workers[0].wait() == 3);
  CHECK_THAT(workers[0].err(), Has("lost rank 2: the process has ended"));
}

TEST_CASE("reducers that are reclaimed one after another while a rank is late do not end the job") {
  constexpr int kPoolSize = 8;
  DirectJob job(kPoolSize, 2);
  const InputTable table(2);
  // Each new view is sent the same chunk, and then a reducer dies.
  uint64_t sent = job.ranks[0].counters().bytes_sent;
  CheckedCall early(job.ranks[0], table, {100});
  for (int index = 0; index < kPoolSize - 1; ++index) {
    wait_until("the call to be sent", [&] { return job.ranks[0].counters().bytes_sent > sent; });
    sent = job.ranks[0].counters().bytes_sent;
    job.pool[index].kill();
  }
  CHECK(CheckedCall(job.ranks[1], table, {100}).finish().empty());
  CHECK(early.finish().empty());
  wait_until("the last failover", [&] { return job.ranks[0].counters().reducers_in_use == 1; });
}

TEST_CASE("a job starts without reducers that are full or have another token, and takes them when they can") {
  const ScopedEnvironment settings({{"ALLSUM_TOKEN", "new"}, {"ALLSUM_SILENCE", "2"}});
  const Warnings warnings;
  const Reducer willing;
  const Reducer full({"--max-jobs", "1"});
  const Reducer stale({}, {{"ALLSUM_TOKEN", "old"}});
  std::optional<Ranks> occupant(std::in_place, full.address(), 1);

  SECTION("one is willing") {
    Ranks ranks(willing.address() + "," + full.address() + "," + stale.address(), 3);
    check_allreduce(ranks);
    CHECK(ranks[0].counters().reducers_in_use == 1);
    CHECK_THAT(warnings.all(),
               Has(full.address()) && Has("--max-jobs") && Has(stale.address()) && Has("wrong token"));
    occupant.reset();
    wait_for_reducers(ranks, 2);
    check_allreduce(ranks);
  }
  SECTION("none is") {
    const Outcome outcome = outcome_of([&] { Ranks(full.address() + "," + stale.address(), 1); });
    CHECK(outcome.status == ALLSUM_REFUSED);
    CHECK_THAT(outcome.error,
               Has(full.address()) && Has("--max-jobs") && Has(stale.address()) && Has("wrong token"));
    CHECK(warnings.all().empty());
  }
}

TEST_CASE("a reducer that had room for only the later ranks serves the job all the same") {
  Pool pool(2, {"--max-jobs", "1"});
  std::optional<Ranks> occupant(std::in_place, pool[0].address(), 1);
  const std::string job = unique_job();
  WorkerProcess first(pool.servers(), job, 0, 2);
  wait_until("a refusal", [&] { return pool[0].metric("allsum_refusals_total") > 0; });
  occupant.reset();
  pool[0].wait_for_metric("allsum_jobs", 0);
  const WorkerProcess second(pool.servers(), job, 1, 2);
  first.wait_for_output("reducers_in_use=2");
  CHECK(pool[0].metric("allsum_jobs") == 1);
}

TEST_CASE("a rank whose heartbeats pass and whose data does not is named, and no reducer is blamed") {
  const Relay::Direction direction = GENERATE(Relay::kUp, Relay::kDown);
  CAPTURE(direction);
  RelayedJob job(2, 3, kShortSilence);
  job.pool.block({.rank = 1, .direction = direction, .lanes_only = true});
  CallOnAllRanks call(job.ranks, InputTable(3), {20'000});
  for (int rank = 0; rank < job.ranks.size(); ++rank) {
    wait_until("a warning", [&] { return !job.warnings.of_rank(rank).empty(); });
    CHECK_THAT(job.warnings.of_rank(rank)[0],
               Has("no data gets through between rank 1 and the pool") && Has("MTU"));
  }
  sleep_for(2.5);  // past the time at which a reducer would be given up
  job.pool.unblock();
  call.finish();
  CHECK(job.ranks[0].counters().failovers == 0);
}
