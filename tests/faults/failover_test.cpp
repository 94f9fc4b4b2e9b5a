// A reducer is lost in the middle of a call, and the same call finishes with the same bits.
#include <csignal>

#include "tests/faults/fixtures.hpp"
#include "tests/support/catch.hpp"

using namespace allsum;
using namespace allsum::test;
using proto::Kind;

namespace {

void check_one_warning(Ranks& ranks, const Warnings& warnings, const std::string& reducer) {
  INFO(warnings.all());
  for (int rank = 0; rank < ranks.size(); ++rank) {
    REQUIRE(warnings.of_rank(rank).size() == 1);
    CHECK_THAT(warnings.of_rank(rank)[0], Has(reducer));
    CHECK(ranks[rank].counters().failovers == 1);
  }
}

}  // namespace

TEST_CASE("a reducer is killed with a chunk half delivered, in a call far larger than the replay buffer") {
  RelayedJob job(3, 4, {{"ALLSUM_WINDOW", "512K"}});
  const InputTable table(4);
  job.pool.relay(0).hold_answers(1, 1'000'001);
  CallOnAllRanks call(job.ranks, table, {2 << 20});
  const std::string victim = job.pool.relay(0).address();
  wait_until("rank 1 to read half a chunk", [&] { return job.pool.relay(0).has_held_answers(); });
  wait_until("rank 0 to get ahead",
             [&] { return bytes_from(job.ranks[0], victim) > bytes_from(job.ranks[1], victim); });
  job.pool[0].kill();

  call.finish();
  check_one_warning(job.ranks, job.warnings, victim);
  CHECK(job.ranks[0].counters().chunks_replayed > 0);
  CHECK(job.ranks[1].counters().partial_chunks_dropped > 0);
  CHECK(job.ranks[1].counters().reducers_in_use == 2);
}

TEST_CASE("ranks that have returned and reused their buffers supply what a slower one missed") {
  const Kind kind = GENERATE(Kind::kAllReduce, Kind::kReduceScatter, Kind::kAllGather, Kind::kBroadcast,
                             Kind::kReduce, Kind::kBarrier);
  CAPTURE(kind);
  RelayedJob job(2, 3);
  // An average shows whether a replayed result is divided again.
  const InputTable table(3, proto::Dtype::kFloat32, proto::Op::kAvg);
  job.pool.hold_answers(1);
  CallOnAllRanks first(job.ranks, table, {.count = 7, .kind = kind, .root = kind == Kind::kReduce ? 1 : 2});
  first.finish(0);
  first.finish(2);
  CallOnAllRanks second(job.ranks, table, {.count = 50'000, .kind = kind, .offset = 99});
  job.pool[0].kill();

  first.finish();
  second.finish();
  CHECK(job.ranks[0].counters().chunks_replayed > 0);
  CHECK(job.ranks[1].counters().chunks_replayed == 0);
}

TEST_CASE("half-width sums that would overflow on the way, Inf, NaN and subnormals come through a replay") {
  // 60000 twice and -60000 twice; Inf and ones; a NaN and ones; the least subnormal four times.
  std::array<std::array<uint16_t, 4>, 4> values = {{{0x7b53, 0x7c00, 0x3c00, 1},
                                                    {0x7b53, 0x3c00, 0x3c00, 1},
                                                    {0xfb53, 0x3c00, 0x7e00, 1},
                                                    {0xfb53, 0x3c00, 0x3c00, 1}}};
  RelayedJob job(2, 4);
  job.pool.hold_answers(1);
  job.ranks.run([&](Communicator& comm, int rank) {
    comm.allreduce(values[rank].data(), values[rank].data(), 4, ALLSUM_FLOAT16, ALLSUM_SUM);
    if (rank == 0) job.pool[0].process().signal(SIGKILL);
  });
  CHECK(values[0][0] == 0);
  CHECK(values[0][1] == 0x7c00);
  CHECK((values[0][2] & 0x7fff) > 0x7c00);
  CHECK(values[0][3] == 4);
  for (const auto& result : values) CHECK(result == values[0]);
  CHECK(job.ranks[0].counters().chunks_replayed > 0);
}

TEST_CASE("after a failover the rest of the pool shares a model's tensors, and tiny calls, evenly") {
  DirectJob job(4, 2, {{"ALLSUM_CHUNK", "8K"}});  // each tensor may leave the shares one chunk apart
  job.pool[3].kill();
  wait_for_reducers(job.ranks, 3);
  const InputTable table(2);
  // The tensors of one layer of a small BERT; then single numbers.
  const std::vector<size_t> layer = {65'536, 256, 65'536, 256,     65'536, 256,     65'536,
                                     256,    256, 256,    262'144, 1024,   262'144, 256};
  for (const std::vector<size_t>& counts : {layer, std::vector<size_t>(300, 1)}) {
    std::array<double, 3> bytes{};
    for (size_t index = 0; index < 3; ++index)
      bytes[index] = -static_cast<double>(bytes_from(job.ranks[0], job.pool[index].address()));
    for (const size_t count : counts) CallOnAllRanks(job.ranks, table, {count}).finish();
    for (size_t index = 0; index < 3; ++index)
      bytes[index] += static_cast<double>(bytes_from(job.ranks[0], job.pool[index].address()));
    CHECK(std::ranges::max(bytes) < 1.05 * std::ranges::min(bytes));
  }
}

TEST_CASE("a rank that is asleep or closing still supplies the last result") {
  const bool is_closing = GENERATE(false, true);
  RelayedJob job(2, 2);
  job.pool.hold_answers(1);
  CallOnAllRanks call(job.ranks, InputTable(2), {5000});
  call.finish(0);
  const auto closing = std::async(std::launch::async, [&] {
    if (is_closing) job.ranks.destroy(0);
  });
  wait_until("rank 0 to be closing", [&] { return job.pool.relay(1).has_seen_closing() == is_closing; });
  CHECK(job.ranks[1].counters().calls == 1);
  job.pool[1].kill();

  call.finish(1);
  CHECK(job.ranks[1].counters().failovers == 1);
  CHECK(closing.wait_for(Seconds(60)) == std::future_status::ready);
}

TEST_CASE("closing ends although the only reducer dies between two ranks' closes") {
  RelayedJob job(1, 2, kShortSilence);
  job.pool[0].process().signal(SIGSTOP);
  const auto first = std::async(std::launch::async, [&] { job.ranks.destroy(0); });
  wait_until("rank 0 to be closing", [&] { return job.pool.relay(0).has_seen_closing(); });
  job.pool[0].kill();
  const auto second = std::async(std::launch::async, [&] { job.ranks.destroy(1); });
  CHECK(first.wait_for(Seconds(30)) == std::future_status::ready);
  CHECK(second.wait_for(Seconds(30)) == std::future_status::ready);
}

TEST_CASE("a frozen reducer is replaced, and its stale sums do no harm when it thaws") {
  DirectJob job(2, 3, kShortSilence);
  BackgroundLoad load(job.ranks);
  job.pool[1].process().signal(SIGSTOP);
  wait_for_reducers(job.ranks, 1);
  load.wait_for_progress();
  job.pool[1].process().signal(SIGCONT);
  wait_for_reducers(job.ranks, 2);
  load.wait_for_progress();
  load.finish();

  check_one_warning(job.ranks, job.warnings, job.pool[1].address());
  CHECK_THAT(job.warnings.all(), Has("no answer for 2 s"));
  CHECK(job.ranks[2].counters().rejoins == 1);
}

TEST_CASE("all ranks leave a reducer whose path to one of them fails in one direction") {
  const Relay::Direction direction = GENERATE(Relay::kUp, Relay::kDown);
  CAPTURE(direction);
  RelayedJob job(2, 3, kShortSilence);
  BackgroundLoad load(job.ranks);
  job.pool.relay(0).block({.rank = 2, .direction = direction});
  wait_for_reducers(job.ranks, 1);
  load.wait_for_progress();
  load.finish();
  sleep_for(1);  // five heartbeats, in which the other ranks must not bring the reducer back
  check_one_warning(job.ranks, job.warnings, job.pool.relay(0).address());
  CHECK(job.ranks[0].counters().rejoins == 0);
}

TEST_CASE("a path that passes handshakes and heartbeats but no data is dropped, and not soon tried again") {
  const ScopedEnvironment silence(kShortSilence);
  const Warnings warnings;
  RelayedPool pool(2);
  pool.relay(1).block({.direction = Relay::kUp, .lanes_only = true});
  Ranks ranks = running_job(pool.servers(), 2);
  sleep_for(1);  // five heartbeats, in which the reducer must not be taken back
  check_allreduce(ranks);
  check_one_warning(ranks, warnings, pool.relay(1).address());
  CHECK_THAT(warnings.all(), Has("no data gets through"));
}

TEST_CASE("a second reducer is killed while the job recovers from the first") {
  RelayedJob job(3, 3);
  job.pool.hold_answers(1);
  CallOnAllRanks call(job.ranks, InputTable(3), {20'000});
  call.finish(0);
  // So the replay cannot reach rank 1 either.
  job.pool.block({.rank = 1, .lanes_only = true});
  job.pool[0].kill();
  wait_until("the replay", [&] { return job.ranks[0].counters().chunks_replayed > 0; });
  job.pool[1].kill();
  wait_for_reducers(job.ranks, 1);
  job.pool.relay(2).unblock();

  call.finish();
  CHECK(job.ranks[1].counters().failovers == 2);
}

TEST_CASE("of fifty jobs on little memory, those admitted outlive a kill and a stopped worker") {
  Pool pool(2, {"--memory", "32M", "--threads", "1"});
  const auto stopped = start_workers(pool.servers(), unique_job(), 2, {{"ALLSUM_SILENCE", "60"}});
  stopped[1].signal(SIGSTOP);
  const ScopedEnvironment small({{"ALLSUM_WINDOW", "256K"}, {"ALLSUM_THREADS", "1"}});
  std::deque<Ranks> jobs;
  for (int job = 0; job < 50; ++job) {
    try {
      jobs.emplace_back(pool.servers(), 2);
    } catch (const Error& error) {
      CHECK(error.status() == ALLSUM_REFUSED);
      CHECK_THAT(error.what(), Has("--memory"));
    }
  }
  CHECK(jobs.size() >= 5);
  CHECK(jobs.size() < 50);

  const InputTable table(2);
  std::deque<CallOnAllRanks> calls;
  for (Ranks& job : jobs) calls.emplace_back(job, table, Shape{100'000});
  pool[0].kill();
  for (CallOnAllRanks& call : calls) call.finish();
  for (Ranks& job : jobs) wait_for_reducers(job, 1);
  CHECK(pool[1].metric("allsum_memory_reserved_bytes") <= pool[1].metric("allsum_memory_limit_bytes"));
}

TEST_CASE("two communicators that are called in opposite orders both recover") {
  Pool pool(2);
  Ranks one(pool.servers(), 2);
  Ranks other(pool.servers(), 2);
  const InputTable table(2);
  const Shape shape{1 << 20};
  std::deque<CheckedCall> calls;
  calls.emplace_back(one[0], table, shape);
  calls.emplace_back(other[1], table, shape);
  pool[0].kill();
  calls.emplace_back(other[0], table, shape);
  calls.emplace_back(one[1], table, shape);
  for (CheckedCall& call : calls) CHECK(call.finish().empty());
  CHECK(one[0].counters().failovers == 1);
  CHECK(other[0].counters().failovers == 1);
}
