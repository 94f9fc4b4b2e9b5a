// Sums and averages on the narrow wires, through real reducers.
#include <cmath>
#include <random>

#include "client/lib/wire_choice.hpp"
#include "tests/hosts/hosts.hpp"
#include "tests/support/catch.hpp"

using namespace allsum;
using namespace allsum::test;
using proto::Dtype;
using proto::Kind;
using proto::Op;
using proto::Wire;
using reference::Bytes;

namespace {

constexpr std::array kSummingKinds = {Kind::kAllReduce, Kind::kReduceScatter, Kind::kReduce};
constexpr int kRoot = 1;

struct Sum {
  size_t count;
  Kind kind = Kind::kAllReduce;
  Dtype dtype = Dtype::kFloat32;
  Op op = Op::kSum;
  std::optional<Wire> named = {};  // in the call itself
};

// One call on every rank, posted when it is made. Each output is followed by bytes that must not change.
class PostedSum {
 public:
  PostedSum(Ranks& ranks, const Sum& sum, std::vector<Bytes> inputs = {})
      : sum_(sum), bytes_(sum.count * size_of(sum.dtype)), inputs_(std::move(inputs)) {
    const size_t parts = sum.kind == Kind::kReduceScatter ? ranks.size() : 1;
    if (inputs_.empty())
      inputs_ = reference::make_gradients(sum.dtype, ranks.size(), parts * sum.count, sum.count);
    outputs_.assign(ranks.size(), Bytes(bytes_ + kGuard.size(), kGuard[0]));
    const auto dtype = static_cast<allsum_dtype>(sum.dtype);
    const allsum_op op = sum.named ? client::op_on_wire(sum.op, *sum.named) : static_cast<allsum_op>(sum.op);
    for (int rank = 0; rank < ranks.size(); ++rank) {
      const std::byte* in = inputs_[rank].data();
      std::byte* out = outputs_[rank].data();
      requests_.push_back(sum.kind == Kind::kAllReduce ? ranks[rank].iallreduce(in, out, sum.count, dtype, op)
                          : sum.kind == Kind::kReduce
                              ? ranks[rank].ireduce(in, out, sum.count, dtype, op, kRoot)
                              : ranks[rank].ireduce_scatter(in, out, sum.count, dtype, op));
    }
  }

  std::span<const std::byte> result(size_t rank) const {
    requests_[rank].wait();
    return std::span(outputs_[rank]).first(bytes_);
  }

  // Requires that every rank has the bits that `wire` gives.
  void check(Wire wire, const Hosts& hosts = {}) const {
    CAPTURE(sum_.count, name_of(sum_.kind), name_of(sum_.dtype), name_of(sum_.op), name_of(wire));
    for (const Request& request : requests_) request.wait();
    Bytes expected;
    for (size_t rank = 0; rank < inputs_.size(); ++rank) {
      if (rank == 0 || sum_.kind == Kind::kReduceScatter)
        expected = reference::fold_by_hosts(sum_.dtype, sum_.op, part(rank), hosts, wire);
      if (sum_.kind == Kind::kReduce && rank != kRoot) continue;
      REQUIRE_THAT(reference::difference(sum_.dtype, result(rank), expected), Catch::Matchers::Equals(""));
      REQUIRE(std::ranges::equal(std::span(outputs_[rank]).subspan(bytes_), kGuard));
    }
  }

 private:
  static inline const Bytes kGuard = Bytes(128, std::byte{0x5a});

  std::vector<Bytes> part(size_t index) const {
    std::vector<Bytes> parts;
    parts.reserve(inputs_.size());
    for (const Bytes& input : inputs_)
      parts.emplace_back(&input[index * bytes_], &input[index * bytes_] + bytes_);
    return parts;
  }

  Sum sum_;
  size_t bytes_;
  std::vector<Bytes> inputs_;
  std::vector<Bytes> outputs_;
  std::vector<Request> requests_;
};

Bytes bytes_of(const std::vector<float>& values) {
  const auto bytes = std::as_bytes(std::span(values));
  return {bytes.begin(), bytes.end()};
}

std::span<const float> floats_of(std::span<const std::byte> bytes) {
  return {reinterpret_cast<const float*>(bytes.data()), bytes.size() / sizeof(float)};
}

}  // namespace

TEST_CASE("each wire rounds the inputs once and the result once") {
  const Wire wire = GENERATE(Wire::kFp16, Wire::kBf16, Wire::kInt8);
  DirectJob job(2, 3, {{"ALLSUM_WIRE", std::string(name_of(wire))}});
  for (const Kind kind : kSummingKinds) {
    for (const Op op : {Op::kSum, Op::kAvg}) {
      PostedSum(job.ranks, {20'001, kind, Dtype::kFloat32, op}).check(wire);
      for (const Dtype half : {Dtype::kFloat16, Dtype::kBfloat16})
        PostedSum(job.ranks, {33'003, kind, half, op}).check(wire == Wire::kInt8 ? wire : Wire::kExact);
    }
  }
}

TEST_CASE("small calls, copies and other types and operators stay exact") {
  const Wire wire = GENERATE(Wire::kFp16, Wire::kBf16, Wire::kInt8);
  DirectJob job(2, 4, {{"ALLSUM_WIRE", std::string(name_of(wire))}});
  for (const Kind kind : kSummingKinds) {
    const size_t least = kind == Kind::kReduceScatter ? 4096 : 16'384;
    PostedSum(job.ranks, {least - 1, kind}).check(Wire::kExact);
    PostedSum(job.ranks, {least, kind}).check(wire);
  }
  PostedSum(job.ranks, {32'767, Kind::kAllReduce, Dtype::kBfloat16}).check(Wire::kExact);
  for (const Kind kind : {Kind::kAllGather, Kind::kBroadcast})
    CallOnAllRanks(job.ranks, InputTable(4), {70'000, kind}).finish();
  CallOnAllRanks(job.ranks, InputTable(4, Dtype::kFloat32, Op::kMax), {70'000}).finish();
  for (const Dtype dtype : {Dtype::kInt8, Dtype::kInt32, Dtype::kFloat64, Dtype::kFloat8E4M3})
    CallOnAllRanks(job.ranks, InputTable(4, dtype), {70'000}).finish();
}

TEST_CASE("a call that names its wire takes it, at any size") {
  DirectJob job(1, 3, {{"ALLSUM_WIRE", GENERATE("exact", "bf16")}});
  for (const Wire wire : {Wire::kExact, Wire::kFp16, Wire::kBf16, Wire::kInt8}) {
    for (const size_t count : {1, 31, 32, 33, 20'000})
      PostedSum(job.ranks, {count, kSummingKinds[count % 3], Dtype::kFloat32, Op::kAvg, wire}).check(wire);
  }
  PostedSum(job.ranks, {99, Kind::kAllReduce, Dtype::kBfloat16, Op::kSum, Wire::kBf16}).check(Wire::kExact);
  job.ranks.run([](Communicator& comm, int) {
    comm.allreduce<float>(nullptr, nullptr, 0, allsum_op_on_wire(ALLSUM_SUM, ALLSUM_ON_INT8));
  });
}

TEST_CASE("the last wire that an operator is given holds") {
  const allsum_op on_fp16 = allsum_op_on_wire(ALLSUM_AVG, ALLSUM_ON_FP16);
  CHECK(allsum_op_on_wire(on_fp16, ALLSUM_ON_EXACT) == allsum_op_on_wire(ALLSUM_AVG, ALLSUM_ON_EXACT));
  CHECK(allsum_op_on_wire(on_fp16, ALLSUM_ON_DEFAULT) == ALLSUM_AVG);
}

TEST_CASE("a job of one rank rounds nothing") {
  DirectJob job(1, 1, {{"ALLSUM_WIRE", "int8"}});
  PostedSum(job.ranks, {20'000}).check(Wire::kExact);
  PostedSum(job.ranks, {.count = 99, .named = Wire::kBf16}).check(Wire::kExact);
}

TEST_CASE("a wire that cannot carry a call is refused, and ranks that name different ones are told") {
  DirectJob job(1, 2);
  std::array<double, 2> values{};
  const auto refusal = [&](allsum_dtype dtype, allsum_op op, int wire) {
    const auto on_wire = allsum_op_on_wire(op, static_cast<allsum_wire>(wire));
    const Outcome outcome = outcome_of([&] { job.ranks[0].allreduce(&values, &values, 1, dtype, on_wire); });
    CHECK(outcome.status == ALLSUM_INVALID_ARGUMENT);
    return outcome.error;
  };
  CHECK_THAT(refusal(ALLSUM_FLOAT32, ALLSUM_MAX, ALLSUM_ON_INT8),
             Has("int8 wire") && Has("the max of float32"));
  CHECK_THAT(refusal(ALLSUM_INT8, ALLSUM_SUM, ALLSUM_ON_INT8), Has("the sum of int8"));
  CHECK_THAT(refusal(ALLSUM_BFLOAT16, ALLSUM_SUM, ALLSUM_ON_FP16), Has("fp16 wire") && Has("of bfloat16"));
  CHECK_THAT(refusal(ALLSUM_FLOAT32, ALLSUM_SUM, 5), Has("5 is no allsum_wire"));

  const auto outcomes = job.ranks.attempt([&](Communicator& comm, int rank) {
    const allsum_op op = allsum_op_on_wire(ALLSUM_SUM, rank == 0 ? ALLSUM_ON_DEFAULT : ALLSUM_ON_INT8);
    comm.allreduce(&values[rank], &values[rank], 1, ALLSUM_FLOAT32, op);
  });
  for (const Outcome& outcome : outcomes) {
    CHECK(outcome.status == ALLSUM_MISMATCH);
    CHECK_THAT(outcome.error, Has("sent as int8"));
  }
}

TEST_CASE("the int8 wire is refused if a chunk cannot hold one group") {
  const ScopedEnvironment scope(Environment{{"ALLSUM_CHUNK", "32"}});
  const Pool pool(1);
  Ranks ranks(pool.servers(), 2);
  CHECK_THROWS_WITH(PostedSum(ranks, {.count = 9, .named = Wire::kInt8}), Has("ALLSUM_CHUNK of at least 34"));
}

TEST_CASE("the int8 wire's bits do not depend on the pool, the chunks, skipped zeros or encryption") {
  const auto [reducers, environment] = GENERATE(table<int, Environment>({
      {1, {{"ALLSUM_CHUNK", "1M"}}},
      {5, {{"ALLSUM_THREADS", "3"}, {"ALLSUM_SKIP_ZEROS", "0"}}},
      {3, {{"ALLSUM_CHUNK", "1000"}, {"ALLSUM_WINDOW", "3000"}}},
      {2, {{"ALLSUM_CHUNK", "40"}, {"ALLSUM_WINDOW", "4K"}}},
      {2, {{"ALLSUM_TOKEN", "secret"}, {"ALLSUM_ENCRYPT", "1"}}},
  }));
  const ScopedEnvironment scope(environment);
  const Pool pool(reducers);
  Ranks ranks(pool.servers(), 3, [](Options& options) { options.wire = "INT8"; });
  for (const Kind kind : kSummingKinds) PostedSum(ranks, {40'007, kind}).check(Wire::kInt8);
}

TEST_CASE("a host combines its ranks before rounding, and the whole call decides whether it is small") {
  const std::string placement = GENERATE("aaa", "abab", "aaab");
  const Wire wire = GENERATE(Wire::kBf16, Wire::kInt8);
  CombiningJob job(placement, 2, {{"ALLSUM_WIRE", std::string(name_of(wire))}});
  CAPTURE(placement);
  PostedSum(job.ranks, {16'383}).check(Wire::kExact, job.hosts);
  // Each piece of these is under 64 KiB.
  for (const Kind kind : kSummingKinds) {
    PostedSum(job.ranks, {16'411, kind}).check(wire, job.hosts);
    PostedSum(job.ranks, {16'411, kind, Dtype::kFloat32, Op::kAvg}).check(wire, job.hosts);
  }
  PostedSum(job.ranks, {5003, Kind::kAllReduce, Dtype::kFloat16, Op::kAvg, Wire::kInt8})
      .check(Wire::kInt8, job.hosts);
}

TEST_CASE("the int8 wire gives the same bits through a failover") {
  const Kind kind = GENERATE(from_range(kSummingKinds));
  RelayedJob job(2, 3, {{"ALLSUM_WIRE", "int8"}, {"ALLSUM_WINDOW", "64K"}});
  // The root gets the most from the reducer, and is the rank that falls behind.
  job.pool.relay(0).hold_answers(kRoot, 30'001);
  const PostedSum sum(job.ranks, {kind == Kind::kReduceScatter ? 120'011U : 200'003U, kind});
  wait_until("the root to read half a chunk", [&] { return job.pool.relay(0).has_held_answers(); });
  job.pool[0].kill();
  sum.check(Wire::kInt8);
  CHECK(job.ranks[0].counters().failovers == 1);
  CHECK(job.ranks[kRoot].counters().partial_chunks_dropped > 0);
}

TEST_CASE("the int8 wire gives the values worked out by hand") {
  constexpr float kInf = std::numeric_limits<float>::infinity();
  DirectJob job(1, 2);
  std::vector<float> first(129), second(129);
  // Steps of 1 and of 0.5 on the way up, and of 1.5 on the way down.
  std::ranges::copy(std::array{127.0F, 2.5F, -40.4F, 0.4F}, first.begin());
  std::ranges::copy(std::array{63.5F, 1.1F, 0.0F, 0.2F}, second.begin());
  // Inf and NaN spoil their own groups alone, and the last group has one value.
  first[40] = -kInf;
  second[70] = std::nanf("");
  second[128] = 127 * 0x1p-100F;
  const PostedSum sum(job.ranks, {.count = 129, .named = Wire::kInt8}, {bytes_of(first), bytes_of(second)});

  std::vector<float> expected(129);
  std::ranges::copy(std::array{190.5F, 3.0F, -40.5F, 0.0F}, expected.begin());
  std::fill_n(&expected[32], 64, std::nanf(""));
  expected[40] = -kInf;
  expected[128] = second[128];
  for (const size_t rank : {0, 1})
    CHECK_THAT(reference::difference(Dtype::kFloat32, sum.result(rank), bytes_of(expected)),
               Catch::Matchers::Equals(""));
}

TEST_CASE("on the int8 wire a value takes 34/32 bytes, and zeros take none") {
  RelayedJob job(1, 2, {{"ALLSUM_WIRE", "int8"}});
  constexpr size_t kCount = 320'000;
  const auto traffic = [&](size_t zeros) {
    std::vector<float> values(kCount, 127);
    std::fill_n(values.begin(), zeros, -0.0F);
    const allsum_counters before = job.ranks[0].counters();
    PostedSum(job.ranks, {kCount}, {bytes_of(values), bytes_of(values)}).check(Wire::kInt8);
    job.ranks.run([](Communicator& comm, int) { comm.barrier(); });
    const allsum_counters after = job.ranks[0].counters();
    CHECK(after.bytes_received - before.bytes_received == after.bytes_sent - before.bytes_sent);
    return after.bytes_sent - before.bytes_sent;
  };
  CHECK(traffic(0) == 340'000);
  CHECK(traffic(kCount / 2) < 171'000);
  CHECK(traffic(kCount) == 0);
}

TEST_CASE("the int8 wire's error is under 1% at every scale, and does not grow with the ranks") {
  const int world_size = GENERATE(2, 16);
  constexpr size_t kStretch = 4001, kScales = 15;
  DirectJob job(2, world_size, {{"ALLSUM_WIRE", "int8"}});
  std::mt19937 random(1);
  std::normal_distribution<double> normal;
  std::vector<double> exact(kScales * kStretch);
  std::vector<Bytes> inputs;
  for (int rank = 0; rank < world_size; ++rank) {
    std::vector<float> values(exact.size());
    for (size_t i = 0; i < values.size(); ++i) {
      const double scale = std::pow(10, -6 + 7 * static_cast<double>(i) / static_cast<double>(values.size()));
      exact[i] += values[i] = static_cast<float>(scale * normal(random));
    }
    inputs.push_back(bytes_of(values));
  }
  const PostedSum sum(job.ranks, {exact.size()}, inputs);
  for (int rank = 1; rank < world_size; ++rank) REQUIRE(std::ranges::equal(sum.result(rank), sum.result(0)));
  const std::span<const float> result = floats_of(sum.result(0));
  for (size_t first = 0; first < exact.size(); first += kStretch) {
    double error = 0, norm = 0;
    for (size_t i = first; i < first + kStretch; ++i) {
      error = std::hypot(error, result[i] - exact[i]);
      norm = std::hypot(norm, exact[i]);
    }
    CHECK(error / norm < 1e-2);
  }
}
