// Results and bytes when the ranks of a host combine through shared memory.
#include <csignal>
#include <numeric>

#include "tests/hosts/hosts.hpp"
#include "tests/support/catch.hpp"

using namespace allsum;
using namespace allsum::test;
using proto::Dtype;
using proto::Kind;
using proto::Op;

namespace {

constexpr std::array kDataKinds = {Kind::kAllReduce, Kind::kReduceScatter, Kind::kAllGather, Kind::kBroadcast,
                                   Kind::kReduce};

uint64_t bytes_of_host(CombiningJob& job, const std::string& host, uint64_t allsum_counters::* bytes) {
  uint64_t total = 0;
  for (int rank = 0; rank < job.ranks.size(); ++rank)
    total += job.hosts[rank] == host ? job.ranks[rank].counters().*bytes : 0;
  return total;
}

}  // namespace

TEST_CASE("every collective is exact on one host, on equal hosts, and on unequal and interleaved ones") {
  const std::string placement = GENERATE("aaa", "aabb", "abacab");
  CombiningJob job(placement, 2);
  const InputTable table = job.table();
  for (const size_t count : {0, 1, 1025, 300'001}) {
    for (const Kind kind : kDataKinds) {
      CAPTURE(placement, count, name_of(kind));
      REQUIRE_NOTHROW(
          job.check(table, {count, kind, count % 999, static_cast<int>((count + 2) % placement.size())}));
    }
  }
  job.check(table, {0, Kind::kBarrier});
  CHECK(job.ranks[0].counters().calls == 21);
  CHECK(job.warnings.all().empty());
}

TEST_CASE("every type and operator is folded by host, and then across hosts") {
  const std::string placement = GENERATE("aaa", "abab", "aaab");
  CombiningJob job(placement, 1);
  for (size_t type = 0; type < proto::kDtypeNames.size(); ++type) {
    for (const Op op : {Op::kSum, Op::kProd, Op::kMax, Op::kMin, Op::kAvg}) {
      CAPTURE(placement, proto::kDtypeNames[type], name_of(op));
      REQUIRE_NOTHROW(job.check(job.table(static_cast<Dtype>(type), op), {InputTable::kLength}));
    }
  }
}

TEST_CASE("an average of narrow floats does not overflow on the way") {
  const auto [placement, wire] = GENERATE(table<std::string, allsum_wire>(
      {{"aabb", ALLSUM_ON_FP16}, {"aaab", ALLSUM_ON_FP16}, {"aaab", ALLSUM_ON_BF16}}));
  CombiningJob job(placement, 1);
  std::vector<float> values = {40960, 49152, 57344, 16384};
  job.ranks.run([&, op = allsum_op_on_wire(ALLSUM_AVG, wire)](Communicator& comm, int rank) {
    comm.allreduce(&values[rank], &values[rank], 1, op);
  });
  CHECK(values == std::vector<float>(4, 40960));
}

TEST_CASE("a call that goes round the rings, and more calls in flight than those hold, are exact") {
  const std::string placement = GENERATE("aa", "aab");
  CombiningJob job(placement, 2);
  const InputTable table = job.table(Dtype::kInt64);
  job.check(table, {9 << 20});
  std::deque<CallOnAllRanks> calls;
  for (size_t call = 0; call < 300; ++call)
    calls.emplace_back(job.ranks, table, Shape{call, kDataKinds[call % 5], call, 1});
  for (CallOnAllRanks& call : calls) REQUIRE_NOTHROW(call.finish());
}

TEST_CASE("input and output may be apart") {
  CombiningJob job("aab", 1);
  constexpr size_t kCount = 5000;
  std::vector<std::vector<int32_t>> inputs(3, std::vector<int32_t>(3 * kCount));
  for (int rank = 0; rank < 3; ++rank) std::iota(inputs[rank].begin(), inputs[rank].end(), 100'000 * rank);
  const auto before = inputs;
  auto scattered = inputs, gathered = inputs, sent = inputs;
  job.ranks.run([&](Communicator& comm, int rank) {
    comm.reduce_scatter(inputs[rank].data(), scattered[rank].data(), kCount, ALLSUM_INT32, ALLSUM_SUM);
    comm.allgather(inputs[rank].data(), gathered[rank].data(), kCount, ALLSUM_INT32);
    comm.broadcast(rank == 1 ? &inputs[1][7] : nullptr, sent[rank].data(), kCount, ALLSUM_INT32, 1);
  });
  CHECK(inputs == before);
  for (size_t rank = 0; rank < 3; ++rank) {
    for (size_t i = 0; i < kCount; ++i) {
      REQUIRE(scattered[rank][i] == static_cast<int32_t>(300'000 + 3 * (rank * kCount + i)));
      REQUIRE(gathered[rank][2 * kCount + i] == inputs[2][i]);
      REQUIRE(sent[rank][i] == inputs[1][7 + i]);
    }
  }
}

TEST_CASE("a host sends a call once, and each of its ranks takes a shard") {
  CombiningJob job("aaaabb", 2, {{"ALLSUM_SKIP_ZEROS", "0"}});
  constexpr size_t kBytes = 6 << 20;
  const InputTable table = job.table();
  job.check(table, {kBytes / 4});
  for (int rank = 0; rank < 6; ++rank)
    CHECK(job.ranks[rank].counters().bytes_sent == kBytes / (rank < 4 ? 4 : 2));
  CHECK(job.ranks[0].counters().hosts == 2);
  CHECK(job.ranks[5].reducer_counters(0).bytes_sent + job.ranks[5].reducer_counters(1).bytes_sent ==
        kBytes / 2);

  job.check(table, {kBytes / 4 / 6, Kind::kAllGather});
  CHECK(bytes_of_host(job, "a", &allsum_counters::bytes_sent) == kBytes + kBytes / 6 * 4);
  CHECK(bytes_of_host(job, "a", &allsum_counters::bytes_received) == kBytes + kBytes / 6 * 2);
  job.check(table, {kBytes / 4 / 6, Kind::kReduceScatter});
  CHECK(bytes_of_host(job, "b", &allsum_counters::bytes_sent) == 2 * kBytes + kBytes / 6 * 2);
  CHECK(bytes_of_host(job, "b", &allsum_counters::bytes_received) == 2 * kBytes);
}

TEST_CASE("ranks of one host need the pool only to meet") {
  CombiningJob job("aaaa", 1);
  job.pool[0].wait_for_metric("allsum_jobs", 0);
  job.pool[0].kill();
  job.check(job.table(), {1 << 20});
  const allsum_counters counters = job.ranks[1].counters();
  CHECK(std::tuple(counters.bytes_sent, counters.hosts, counters.reducers_in_use) == std::tuple(0U, 1, 0));
  CHECK(job.warnings.all().empty());
}

TEST_CASE("ALLSUM_SHARED_MEMORY=0 restores the flat fold, whose bits differ") {
  CombiningJob job("abab", 1, {{"ALLSUM_SHARED_MEMORY", "0"}});
  const InputTable flat(4);
  REQUIRE(flat.folded != job.table().folded);
  job.check(flat, {InputTable::kLength});
  CHECK(job.ranks[0].counters().hosts == 4);
}

TEST_CASE("a rank that asks to stay apart does so, while the others combine") {
  const ScopedEnvironment scope(Environment{{"ALLSUM_SHARED_MEMORY", "1"}});
  const Pool pool(1);
  Ranks ranks(pool.servers(), 3,
              [](Options& options) { options.host_id = options.rank == 0 ? "" : nullptr; });
  CallOnAllRanks(ranks, InputTable(3, Dtype::kFloat32, Op::kSum, hosts_of("abb")), {InputTable::kLength})
      .finish();
  CHECK(ranks[0].counters().hosts == 2);
}

TEST_CASE("the bits outlast a reducer's death, of which each rank warns once") {
  CombiningJob job("aabb", 3);
  const InputTable table = job.table();
  job.pool[1].process().signal(SIGSTOP);
  CallOnAllRanks call(job.ranks, table, {2 << 20});
  job.pool[1].kill();
  call.finish();
  wait_for_reducers(job.ranks, 2);
  for (int rank = 0; rank < 4; ++rank) CHECK(job.warnings.of_rank(rank).size() == 1);
}
