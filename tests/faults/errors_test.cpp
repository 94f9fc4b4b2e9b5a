// What every rank is told when a job cannot go on.
#include <csignal>

#include "common/base/text.hpp"
#include "tests/faults/fixtures.hpp"
#include "tests/support/catch.hpp"

using namespace allsum;
using namespace allsum::test;

namespace {

void check_all_told(const std::vector<Outcome>& outcomes, allsum_status status,
                    const std::vector<std::string>& phrases) {
  for (size_t rank = 0; rank < outcomes.size(); ++rank) {
    CAPTURE(rank, outcomes[rank].error);
    CHECK(outcomes[rank].status == status);
    for (const std::string& phrase : phrases) CHECK_THAT(outcomes[rank].error, Has(phrase));
  }
}

}  // namespace

TEST_CASE("a killed worker fails the others whatever the timeout, and its replacement is kept out") {
  Pool pool(2);
  const std::string job = unique_job();
  auto workers = start_workers(pool.servers(), job, 4, {{"ALLSUM_TIMEOUT", "30m"}});
  workers[2].signal(SIGKILL);
  WorkerProcess replacement(pool.servers(), job, 2, 4, {{"ALLSUM_TIMEOUT", "2"}});
  for (const int rank : {0, 1, 3}) {
    CHECK(workers[rank].wait() == 3);
    CHECK_THAT(workers[rank].err(), Has("peer lost: lost rank 2") && !Has("warning"));
  }
  CHECK(replacement.wait() == 3);
  CHECK(replacement.out().empty());
  wait_until("the pool to forget the job", [&] { return pool.metric("allsum_jobs") == 0; });
}

TEST_CASE("a rank that closes while the others go on is named") {
  DirectJob job(2, 4);
  job.ranks.destroy(1);
  auto outcomes = job.ranks.attempt([](Communicator& comm, int) { comm.barrier(); });
  outcomes.erase(outcomes.begin() + 1);
  check_all_told(outcomes, ALLSUM_PEER_LOST, {"rank 1 has left"});
}

TEST_CASE("ranks that disagree on a call are told who asked for what, and no buffer changes") {
  constexpr size_t kCount = 40'960;
  struct Odd {
    size_t count;
    allsum_dtype dtype;
    allsum_op op;
    bool gathers;
    std::string said;
  };
  Pool pool(3);
  Ranks bystanders(pool.servers(), 2);
  for (const Odd& odd : std::vector<Odd>{
           {kCount + 1, ALLSUM_FLOAT32, ALLSUM_SUM, false, "all-reduce (sum) of 40961 float32"},
           {kCount + 4096, ALLSUM_FLOAT32, ALLSUM_SUM, false, "all-reduce (sum) of 45056 float32"},
           {0, ALLSUM_FLOAT32, ALLSUM_SUM, false, "all-reduce (sum) of 0 float32"},
           {kCount, ALLSUM_INT32, ALLSUM_SUM, false, "all-reduce (sum) of 40960 int32"},
           {kCount, ALLSUM_FLOAT32, ALLSUM_MAX, false, "all-reduce (max) of 40960 float32"},
           {kCount / 4, ALLSUM_FLOAT32, ALLSUM_SUM, true, "all-gather"}}) {
    Ranks ranks(pool.servers(), 4);
    const int earlier_calls = odd.gathers ? 1199 : 1;
    ranks.run([&](Communicator& comm, int) {
      for (int call = 1; call < earlier_calls; ++call) (void)comm.ibarrier();
      comm.barrier();
    });
    const auto inputs = reference::make_inputs(proto::Dtype::kFloat32, 4, 2 * kCount);
    auto buffers = inputs;
    const auto outcomes = ranks.attempt([&](Communicator& comm, int rank) {
      std::byte* data = buffers[rank].data();
      if (rank != 2) return comm.allreduce(data, data, kCount, ALLSUM_FLOAT32, ALLSUM_SUM);
      if (odd.gathers) return comm.iallgather(data + 2 * kCount, data, odd.count, odd.dtype).wait();
      comm.allreduce(data, data, odd.count, odd.dtype, odd.op);
    });
    check_all_told(outcomes, ALLSUM_MISMATCH,
                   {cat("call ", earlier_calls + 1, ":"), "rank 2 asked for " + odd.said,
                    "rank 3 asked for all-reduce (sum) of 40960 float32"});
    CHECK((buffers == inputs));
  }
  check_allreduce(bystanders);
  CHECK(bystanders[0].counters().failovers == 0);
}

TEST_CASE("ranks that disagree on the job are told who asked for what") {
  Pool pool(2);
  const std::string reversed = pool[1].address() + ", " + pool[0].address();
  // Four ranks try to form a job, and the last one's options are changed.
  const auto join = [&](const std::function<void(Options&)>& change) {
    const std::string servers = pool.servers();
    const std::string job = unique_job();
    return on_each_rank(4, [&](int rank) {
      Options options = options_for(servers, job, rank, 4);
      if (rank == 3) change(options);
      Communicator(options).barrier();
    });
  };
  check_all_told(join([](Options& options) { options.world_size = 5; }), ALLSUM_MISMATCH,
                 {"world size", "rank 3 has 5", " has 4"});
  check_all_told(join([](Options& options) { options.rank = 2; }), ALLSUM_MISMATCH,
                 {"two processes claim rank 2"});
  // The order of the pool does not matter, and a reducer that some rank lacks is left out.
  check_all_told(join([&](Options& options) { options.servers = pool[1].address().c_str(); }), ALLSUM_OK, {});
  check_all_told(join([&](Options& options) { options.servers = reversed.c_str(); }), ALLSUM_OK, {});
}

TEST_CASE("a second claim to a rank of a running job is refused, and the job goes on") {
  const ScopedEnvironment silence(kShortSilence);
  Pool pool(2);
  const std::string job = unique_job();
  Ranks ranks(pool.servers(), 3, {}, job);
  check_all_told({outcome_of([&] { Communicator(options_for(pool.servers(), job, 2, 3)); })}, ALLSUM_MISMATCH,
                 {"two processes claim rank 2"});
  check_allreduce(ranks);
}

TEST_CASE("a rank with another job name is missed, and both sides say who came") {
  Pool pool(2);
  const std::string servers = pool.servers();
  const std::array<std::string, 2> jobs = {unique_job(), unique_job()};
  const auto outcomes = on_each_rank(3, [&](int rank) {
    Options options = options_for(servers, jobs[rank / 2], rank, 3);
    options.join_timeout_seconds = 3;
    Communicator{options};
  });
  check_all_told({outcomes[0], outcomes[1]}, ALLSUM_TIMED_OUT, {"rank 2 of 3 did not join", jobs[0]});
  check_all_told({outcomes[2]}, ALLSUM_TIMED_OUT, {"did not join (rank 2 did)", jobs[1]});
}

TEST_CASE("a call times out and names the missing rank, while an idle job and a patient one go on") {
  const ScopedEnvironment silence(kShortSilence);
  Pool pool(2);
  const auto short_timeout = [](Options& options) { options.timeout_seconds = 4; };
  Ranks idle(pool.servers(), 2, short_timeout);
  Ranks patient(pool.servers(), 2);
  const InputTable table(2);
  CheckedCall early(patient[0], table, {100});

  Ranks stuck(pool.servers(), 4, short_timeout);
  const auto outcomes = stuck.attempt([](Communicator& comm, int rank) {
    for (int call = 1; call <= (rank == 3 ? 99 : 100); ++call) comm.barrier();
  });
  CHECK(outcomes[3].status == ALLSUM_OK);
  // Rank 3 may still finish call 100, if its part reaches the reducer before the others' Leave does.
  const Outcome late = outcome_of([&] {
    for (int call = 100; call <= 101; ++call) stuck[3].barrier();
  });
  check_all_told({outcomes[0], outcomes[1], outcomes[2], late}, ALLSUM_TIMED_OUT,
                 {"call 100", "waiting for rank 3"});

  // By now one job has idled for longer than its timeout, and the other has waited past the silence limit.
  check_allreduce(idle);
  CHECK(CheckedCall(patient[1], table, {100}).finish().empty());
  CHECK(early.finish().empty());
  for (Ranks* job : {&idle, &patient, &stuck}) CHECK((*job)[0].counters().failovers == 0);
}

TEST_CASE("a timeout below the silence limit lowers that limit, and says so") {
  const Warnings warnings;
  Reducer reducer;
  const Ranks ranks(reducer.address(), 1, [](Options& options) { options.timeout_seconds = 4; });
  CHECK_THAT(warnings.all(), Has("ALLSUM_SILENCE is lowered from 5 s to 2 s"));
}

TEST_CASE("when the whole pool is gone the error names its addresses") {
  Pool pool(2);
  const auto short_timeout = [](Options& options) { options.timeout_seconds = 3; };
  Ranks ranks(pool.servers(), 2, short_timeout);
  pool[0].kill();
  pool[1].kill();
  CallOnAllRanks call(ranks, InputTable(2), {5000});
  const Outcome joining = outcome_of([&] { Ranks(pool.servers(), 1, short_timeout); });
  auto outcomes = call.outcomes();
  outcomes.push_back(joining);
  check_all_told(outcomes, ALLSUM_POOL_LOST, {pool[0].address() + ": Connection refused", pool[1].address()});
}

TEST_CASE("abort ends a call that a frozen pool holds up, and the buffer is not touched again") {
  // Nothing but the abort can end the call within this test's bounds.
  const ScopedEnvironment patient(Environment{{"ALLSUM_SILENCE", "10m"}});
  Pool pool(2);
  Ranks ranks(pool.servers(), 3, [](Options& options) { options.timeout_seconds = 3600; });
  for (const size_t index : {0, 1}) pool[index].process().signal(SIGSTOP);
  CallOnAllRanks call(ranks, InputTable(3), {1 << 20});
  auto outcomes = std::async(std::launch::async, [&] { return call.outcomes(); });
  wait_until("the call to be in flight", [&] { return ranks[2].counters().bytes_sent > 0; });
  ranks[2].abort();
  const reference::Bytes at_abort = call[2].buffer();
  for (const size_t index : {0, 1}) pool[index].process().signal(SIGCONT);

  const std::vector<Outcome> told = outcomes.get();
  check_all_told({told[0], told[1]}, ALLSUM_PEER_LOST, {"rank 2"});
  check_all_told({told[2], outcome_of([&] { ranks[2].barrier(); })}, ALLSUM_ABORTED, {"aborted"});
  CHECK((call[2].buffer() == at_abort));
}

TEST_CASE("a relaunch under the same name never mixes with what is left of the last run") {
  const bool restarts_pool = GENERATE(false, true);
  CAPTURE(restarts_pool);
  Reducer reducer;
  const std::string job = unique_job();
  auto old = start_workers(reducer.address(), job, 2, {{"ALLSUM_TIMEOUT", "4"}, {"ALLSUM_SILENCE", "2"}});
  old[1].signal(SIGSTOP);
  old[0].signal(SIGKILL);
  if (restarts_pool) {
    reducer.kill();
    reducer.restart();
  }
  // The new rank 0 is offered the old rank 1 before the new one comes.
  WorkerProcess first(reducer.address(), job, 0, 2);
  reducer.wait_for_metric("allsum_jobs", restarts_pool ? 1 : 2);
  old[1].signal(SIGCONT);
  CHECK(old[1].wait() == 3);
  CHECK_THAT(old[1].err(), Has("rank 0"));
  CHECK(first.out().empty());

  WorkerProcess second(reducer.address(), job, 1, 2);
  first.wait_for_output("calls=");
  first.signal(SIGUSR1);
  CHECK(first.wait() == 0);
  CHECK(second.wait() == 0);
}

TEST_CASE("a leftover that never got to start is kept apart by the launcher's restart count") {
  Reducer reducer;
  const std::string job = unique_job();
  WorkerProcess leftover(reducer.address(), job, 1, 2);
  reducer.wait_for_metric("allsum_jobs", 1);
  const auto workers = start_workers(reducer.address(), job, 2, {{"TORCHELASTIC_RESTART_COUNT", "1"}});
  CHECK(leftover.running());
  CHECK(leftover.out().empty());
}
