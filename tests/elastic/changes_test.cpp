// Shrinking, leaving and joining through the API, with the relays holding back what each case needs.
#include "common/base/text.hpp"
#include "tests/hosts/hosts.hpp"
#include "tests/support/catch.hpp"

using namespace allsum;
using namespace allsum::test;

namespace {

using Statuses = std::vector<allsum_status>;

Statuses statuses_of(const std::vector<Outcome>& outcomes) {
  Statuses statuses;
  for (const Outcome& outcome : outcomes) statuses.push_back(outcome.status);
  return statuses;
}

// Every rank adds a value of its own, so the sum shows who took part.
int64_t sum_of_powers(Communicator& comm, int exponent) {
  int64_t value = int64_t{1} << exponent;
  comm.allreduce(&value, &value, 1);
  return value;
}

void expect_sum(Ranks& ranks, int64_t expected) {
  std::atomic<int> wrong = 0;
  ranks.run([&](Communicator& comm, int rank) { wrong += sum_of_powers(comm, rank) != expected ? 1 : 0; });
  CHECK(wrong == 0);
}

void shrink(Ranks& ranks) {
  ranks.run([](Communicator& comm, int /*rank*/) { comm.shrink(); });
}

void lose(Ranks& ranks, int rank) {
  ranks[rank].abort();
  ranks.destroy(rank);
}

}  // namespace

TEST_CASE("an all-reduce that one survivor finished finishes on a survivor that lacked its answers") {
  RelayedJob job(2, 3, kShortSilence);
  const InputTable table(3);
  job.pool.hold_answers(2);
  CallOnAllRanks first(job.ranks, table, {20'000});
  first.finish(0);
  first.finish(1);
  CheckedCall second(job.ranks[2], table, {20'000});
  lose(job.ranks, 0);

  CHECK_NOTHROW(first.finish(2));
  CHECK(outcome_of([&] { second.finish(); }).status == ALLSUM_PEER_LOST);
  shrink(job.ranks);
  for (const int rank : {1, 2}) {
    const Change change = job.ranks[rank].change();
    CHECK(job.ranks[rank].rank() == rank - 1);
    CHECK(change.generation == 1);
    CHECK(change.gone == std::vector{0});
    CHECK(change.joined == 0);
    CHECK(change.last_call == 2);
  }
  expect_sum(job.ranks, 2 + 4);
}

TEST_CASE("the last call that all hold is lower if a part of a reduce-scatter is lost") {
  RelayedJob job(2, 3, kShortSilence);
  const InputTable table(3);
  job.pool.hold_answers(2);
  CallOnAllRanks call(job.ranks, table, {2000, proto::Kind::kReduceScatter});
  call.finish(0);
  call.finish(1);
  lose(job.ranks, 0);

  CHECK(outcome_of([&] { call.finish(2); }).status == ALLSUM_PEER_LOST);
  shrink(job.ranks);
  CHECK(job.ranks[1].change().last_call == 1);
  CHECK(job.ranks[2].change().last_call == 1);
  expect_sum(job.ranks, 2 + 4);
}

TEST_CASE("a host gets the pieces that were lost with its carrier from another host") {
  const ScopedEnvironment environment(
      CombiningJob::with_shared_memory({{"ALLSUM_SILENCE", "2"}, {"ALLSUM_LANES", "1"}}));
  RelayedPool pool(1);
  const Hosts hosts = hosts_of("abb");
  Ranks ranks(pool.servers(), 3, [&](Options& options) { options.host_id = hosts[options.rank].c_str(); });
  const InputTable table(3, proto::Dtype::kFloat32, GENERATE(proto::Op::kSum, proto::Op::kAvg), hosts);
  pool.hold_answers(1);  // on each rail, that is the second host
  CallOnAllRanks call(ranks, table, {100'000});
  call.finish(0);
  ranks[1].abort();

  CHECK_NOTHROW(call.finish(2));
  const std::vector<Outcome> outcomes =
      ranks.attempt([](Communicator& comm, int /*rank*/) { comm.shrink(); });
  CHECK(statuses_of(outcomes) == Statuses{ALLSUM_OK, ALLSUM_ABORTED, ALLSUM_OK});
  CHECK(ranks[2].change().last_call == 1);
  CHECK(ranks[2].world_size() == 2);
}

TEST_CASE("ranks that are excluded get an error, and the others go on") {
  const std::string placement = GENERATE("abcd", "aabb", "aaaa");
  CAPTURE(placement);
  CombiningJob job(placement, 1);
  job.ranks[3].exclude({0, 1});
  const std::vector<Outcome> outcomes = job.ranks.attempt([](Communicator& comm, int rank) {
    if (rank >= 2) comm.shrink();
  });
  CHECK(statuses_of(outcomes) == Statuses(4, ALLSUM_OK));
  for (const int rank : {0, 1}) {
    const Outcome outcome = outcome_of([&] { job.ranks[rank].shrink(); });
    CHECK(outcome.status == ALLSUM_PEER_LOST);
    CHECK_THAT(outcome.error, Has(cat("have given rank ", rank, " up")));
    job.ranks.destroy(rank);
  }
  CHECK(job.ranks[2].change().gone == std::vector{0, 1});
  expect_sum(job.ranks, 4 + 8);
}

TEST_CASE("a call that an excluded rank has sent is no mismatch with the ballots of the others") {
  const std::string placement = GENERATE("abc", "aab");
  for (int attempt = 0; attempt < 4; ++attempt) {
    CAPTURE(placement);
    CombiningJob job(placement, 1);
    const InputTable table = job.table();
    CheckedCall first(job.ranks[0], table, {1000});
    CheckedCall last(job.ranks[2], table, {1000});
    sleep_for(0.02);  // for both to reach the reducer, which only makes the case harder
    const std::vector<Outcome> outcomes = job.ranks.attempt([&](Communicator& comm, int rank) {
      if (rank == 1) comm.exclude({0});
      if (rank == 2) outcome_of([&] { last.finish(); });
      if (rank > 0) comm.shrink();
    });
    CAPTURE(outcomes[1].error, outcomes[2].error);
    CHECK(statuses_of(outcomes) == Statuses(3, ALLSUM_OK));
  }
}

TEST_CASE("regrouping with nobody to drop or take in keeps the communicator and its call numbers") {
  const std::string placement = GENERATE("abc", "aab", "aaa");
  CombiningJob job(placement, 1);
  std::atomic<int> changes = 0;
  for (int round = 0; round < 3; ++round) {
    job.ranks.run([&](Communicator& comm, int /*rank*/) { changes += comm.regroup() ? 1 : 0; });
    job.check(job.table(), {50'000});
  }
  CHECK(changes == 0);
  CHECK(job.ranks[0].counters().calls == 3);
  CHECK(job.ranks[0].change().generation == 0);
}

TEST_CASE("regrouping gives the failure of a call that nobody has waited for, and shrinking still works") {
  DirectJob job(1, 3);
  static_cast<void>(job.ranks[1].ibarrier());
  lose(job.ranks, 0);
  Statuses regrouped(3);
  job.ranks.run([&](Communicator& comm, int rank) {
    regrouped[rank] = outcome_of([&] { comm.regroup(); }).status;
    if (regrouped[rank] == ALLSUM_PEER_LOST) comm.shrink();
  });
  CHECK(regrouped == Statuses{ALLSUM_OK, ALLSUM_PEER_LOST, ALLSUM_OK});
  expect_sum(job.ranks, 2 + 4);
}

TEST_CASE("a party is taken in whole and in its own order, at the same call on every member") {
  Pool pool(2);
  const std::string name = unique_job();
  const std::string servers = pool.servers();
  Ranks members(servers, 2, {}, name);
  std::array<std::optional<Communicator>, 2> party;
  auto joining = std::async(std::launch::async, [&] {
    return on_each_rank(2, [&](int rank) {
      Options options = options_for(servers, name, rank, 2);
      options.party = "one node";
      party[rank] = Communicator::join(options);
    });
  });
  std::array<int, 2> points{};
  members.run([&](Communicator& comm, int rank) {
    while (!comm.regroup()) ++points[rank];
  });
  REQUIRE(statuses_of(joining.get()) == Statuses(2, ALLSUM_OK));
  CHECK(points[0] == points[1]);

  const std::array all = {&members[0], &members[1], &party[0].value(), &party[1].value()};
  std::array<int64_t, 4> sums{};
  on_each_rank(4, [&](int rank) { sums[rank] = sum_of_powers(*all[rank], rank); });
  for (int rank = 0; rank < 4; ++rank) {
    CHECK(all[rank]->rank() == rank);
    CHECK(all[rank]->change().joined == 2);
    CHECK(sums[rank] == 15);
  }
}

TEST_CASE("a joiner with other settings is told why, and the members go on") {
  const Pool pool(1);
  const std::string servers = pool.servers();
  const std::string name = unique_job();
  Ranks members(servers, 2, {}, name);
  const auto setting = GENERATE(Environment::value_type("ALLSUM_CHUNK", "24K"),
                                Environment::value_type("ALLSUM_WIRE", "bf16"));
  const ScopedEnvironment environment(Environment{setting});
  std::atomic<int32_t> is_over = 0;
  auto joining = std::async(std::launch::async, [&] {
    const Outcome outcome = outcome_of([&] { Communicator::join(options_for(servers, name, 0, 1)); });
    is_over = 1;
    return outcome;
  });
  std::atomic<int> changes = 0;
  members.run([&](Communicator& comm, int /*rank*/) {
    for (int32_t stops = 0; stops == 0; comm.allreduce(&stops, &stops, 1, ALLSUM_MAX)) {
      changes += comm.regroup() ? 1 : 0;
      stops = is_over;
    }
  });
  const Outcome outcome = joining.get();
  CHECK(outcome.status == ALLSUM_MISMATCH);
  CHECK_THAT(outcome.error, Has(setting.first));
  CHECK(changes == 0);
  expect_sum(members, 1 + 2);
}

TEST_CASE("a joiner that no job takes in is told so") {
  const Pool pool(1);
  const std::string servers = pool.servers();
  const std::string name = "nobody's";
  Options options = options_for(servers, name, 0, 1);
  options.join_timeout_seconds = 3;
  const Outcome outcome = outcome_of([&] { Communicator::join(options); });
  CHECK(outcome.status == ALLSUM_TIMED_OUT);
  CHECK_THAT(outcome.error, Has("no job named") && Has("nobody's") && Has("allsum_comm_regroup"));
}

TEST_CASE("a joiner without the pool's token is refused") {
  const Pool pool(1, {}, {{"ALLSUM_TOKEN", "the right token"}});
  const std::string servers = pool.servers();
  const std::string name = unique_job();
  Options options = options_for(servers, name, 0, 1);
  options.token = "a wrong token";
  CHECK(outcome_of([&] { Communicator::join(options); }).status == ALLSUM_REFUSED);
}

TEST_CASE("only a lost rank can be shrunk away") {
  DirectJob job(1, 2);
  allsum_comm* next = nullptr;
  CHECK(allsum_comm_shrink(nullptr, &next) == ALLSUM_INVALID_ARGUMENT);
  CHECK(allsum_comm_shrink(job.ranks[0].get(), nullptr) == ALLSUM_INVALID_ARGUMENT);
  for (const int rank : {-1, 0, 2})
    CHECK_THAT(outcome_of([&] { job.ranks[0].exclude({rank}); }).error, Has(cat("cannot exclude ", rank)));

  job.ranks.attempt([](Communicator& comm, int rank) {
    std::array<float, 2> values{};
    comm.allreduce(values.data(), values.data(), rank + 1);
  });
  CHECK(allsum_comm_shrink(job.ranks[0].get(), &next) == ALLSUM_MISMATCH);
  CHECK(next == nullptr);
}
