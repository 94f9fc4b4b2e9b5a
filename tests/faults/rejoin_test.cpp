// Reducers come and go, and a job uses those that are there.
#include <csignal>
#include <cstring>

#include "common/net/clock.hpp"
#include "tests/faults/fixtures.hpp"
#include "tests/support/catch.hpp"

using namespace allsum;
using namespace allsum::test;

TEST_CASE("a whole pool is restarted under load, one reducer at a time, and each is used again unaided") {
  const int pool_size = GENERATE(1, 4);
  const int signal = GENERATE(SIGTERM, SIGKILL);
  CAPTURE(pool_size, signal);
  DirectJob job(pool_size, 4);
  BackgroundLoad load(job.ranks);
  for (int index = 0; index < pool_size; ++index) {
    Reducer& reducer = job.pool[index];
    reducer.process().signal(signal);
    CHECK(reducer.process().wait() == (signal == SIGTERM ? 0 : 128 + SIGKILL));
    reducer.restart();
    wait_until("traffic on " + reducer.address(), [&] { return reducer.metric("allsum_chunks_total") > 0; });
    load.wait_for_progress();
    const std::string reason = signal == SIGTERM ? "it is shutting down)" : "";
    CHECK_THAT(job.warnings.all(), Has(reducer.address() + " is out of use (" + reason));
  }
  load.finish();

  INFO(job.warnings.all());
  for (int rank = 0; rank < job.ranks.size(); ++rank) {
    CHECK(std::ssize(job.warnings.of_rank(rank)) == pool_size);
    CHECK(job.ranks[rank].counters().rejoins == static_cast<uint64_t>(pool_size));
  }
}

TEST_CASE("a pool of one comes back after several silence limits, with a result to replay") {
  RelayedJob job(1, 3, kShortSilence);
  job.pool.hold_answers(2);
  CallOnAllRanks call(job.ranks, InputTable(3), {5000});
  call.finish(0);
  job.pool[0].kill();
  sleep_for(4.5);  // past two silence limits
  job.pool[0].restart();
  call.finish();
  CHECK(job.ranks[0].counters().chunks_replayed > 0);
}

TEST_CASE("a reducer that keeps dying is taken back ever more slowly, and the job advances") {
  DirectJob job(2, 2);
  uint64_t rejoins = 0;
  // From its second loss on it stays out for a twentieth of the silence limit of 5 s, and then twice as long
  // each time.
  for (const double least_seconds_out : {0.0, 0.25, 0.5, 1.0}) {
    const Time killed_at = net::now();
    job.pool[0].kill();
    check_allreduce(job.ranks);
    job.pool[0].restart();
    ++rejoins;
    for (const int rank : {0, 1})
      wait_until("the reducer to be back", [&] { return job.ranks[rank].counters().rejoins == rejoins; });
    CHECK(net::now() - killed_at >= Seconds(least_seconds_out));
  }
  check_allreduce(job.ranks);
}

TEST_CASE("a job starts while part of its pool is down or frozen, and takes the rest when it comes") {
  const Warnings warnings;
  Pool pool(3);
  pool[0].kill();
  pool[2].process().signal(SIGSTOP);
  Ranks ranks = running_job(pool.servers(), 3);
  CHECK(ranks[0].counters().reducers_in_use == 1);
  CHECK_THAT(warnings.all(), Has(pool[0].address()) && Has(pool[2].address()));

  pool[0].restart();
  pool[2].process().signal(SIGCONT);
  wait_for_reducers(ranks, 3);
  check_allreduce(ranks);
  CHECK(bytes_from(ranks[1], pool[0].address()) > 0);
  CHECK(bytes_from(ranks[1], pool[2].address()) > 0);
}

TEST_CASE("workers that start before their pool wait for it, and find it by name") {
  RelayedPool pool(1);
  pool[0].kill();
  const std::string name = "localhost" + pool.relay(0).address().substr(std::strlen("127.0.0.1"));
  auto joining = std::async(std::launch::async, [&name] { return Ranks(name, 2); });
  wait_until("several failed attempts", [&] { return pool.relay(0).connections_accepted() >= 6; });
  pool[0].restart();
  Ranks ranks = joining.get();
  check_allreduce(ranks);
  CHECK(ranks[0].counters().failovers == 0);
}

TEST_CASE("a rank that is slow to reconnect is not taken for dead") {
  const int pool_size = GENERATE(1, 2);
  CAPTURE(pool_size);
  RelayedJob job(pool_size, 3);
  job.pool[0].kill();
  wait_for_reducers(job.ranks, pool_size - 1);
  job.pool.relay(0).block({.rank = 1, .direction = Relay::kUp});
  if (pool_size > 1) job.pool.relay(1).block({.rank = 1, .direction = Relay::kUp, .lanes_only = true});
  job.pool[0].restart();
  CallOnAllRanks call(job.ranks, InputTable(3), {100'000});
  sleep_for(3);  // past the time in which a dead rank is reported
  CHECK(job.ranks[0].counters().calls == 1);
  job.pool.unblock();
  call.finish();
  wait_for_reducers(job.ranks, pool_size);
}

TEST_CASE("a rank that has hung up on its only reducer and is slow to dial again is not taken for dead") {
  RelayedJob job(1, 2);
  job.pool.relay(0).hold_new_connections();
  job.pool.relay(0).block({.rank = 1, .direction = Relay::kDown});
  wait_until("rank 1 to hang up", [&] { return job.ranks[1].counters().failovers == 1; });
  sleep_for(1.4);  // past the time in which a rank whose connections have closed is reported
  job.pool.relay(0).unblock();
  check_allreduce(job.ranks);
  CHECK(job.ranks[0].counters().rejoins == 1);
}
