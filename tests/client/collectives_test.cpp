// Results through real reducers, against the plain reference.
#include <algorithm>
#include <cstring>
#include <random>

#include "tests/support/catch.hpp"
#include "tests/support/ranks.hpp"
#include "tests/support/reducer.hpp"
#include "tests/support/reference.hpp"

using namespace allsum;
using proto::Dtype;
using proto::Op;
using reference::Bytes;

namespace {

allsum_dtype api(Dtype dtype) { return static_cast<allsum_dtype>(dtype); }
allsum_op api(Op op) { return static_cast<allsum_op>(op); }

Bytes part_of(const Bytes& whole, size_t index, size_t bytes) {
  return {whole.data() + index * bytes, whole.data() + (index + 1) * bytes};
}

// Even ranks work in place.
std::vector<Bytes> allreduce(test::Ranks& ranks, std::vector<Bytes> inputs, Dtype dtype, Op op) {
  std::vector<Bytes> outputs(inputs.size(), Bytes(inputs[0].size(), std::byte{0x5a}));
  std::vector<Request> requests;
  for (int rank = 0; rank < ranks.size(); ++rank) {
    if (rank % 2 == 0) outputs[rank] = inputs[rank];
    const Bytes& in = rank % 2 == 0 ? outputs[rank] : inputs[rank];
    requests.push_back(ranks[rank].iallreduce(in.data(), outputs[rank].data(), in.size() / size_of(dtype),
                                              api(dtype), api(op)));
  }
  for (const Request& request : requests) request.wait();
  return outputs;
}

void check_allreduce(test::Ranks& ranks, const std::vector<Bytes>& inputs, Dtype dtype, Op op) {
  const std::vector<Bytes> outputs = allreduce(ranks, inputs, dtype, op);
  REQUIRE(reference::difference(dtype, outputs[0], reference::fold(dtype, op, inputs)).empty());
  REQUIRE(std::ranges::count(outputs, outputs[0]) == ranks.size());
}

}  // namespace

TEST_CASE("every type and operator is exact around the size of a chunk") {
  constexpr size_t kChunk = 16 << 10;
  const test::ScopedEnvironment scope(test::Environment{{"ALLSUM_CHUNK", std::to_string(kChunk)}});
  test::Pool pool(1);
  test::Ranks ranks(pool.servers(), 3);
  for (size_t type = 0; type < proto::kDtypeNames.size(); ++type) {
    const auto dtype = static_cast<Dtype>(type);
    const size_t chunk = kChunk / size_of(dtype);
    for (const size_t count : {size_t{0}, size_t{1}, chunk - 1, chunk, chunk + 1}) {
      const auto inputs = reference::make_inputs(dtype, 3, count, count);
      for (const Op op : {Op::kSum, Op::kProd, Op::kMax, Op::kMin, Op::kAvg}) {
        CAPTURE(name_of(dtype), name_of(op), count);
        check_allreduce(ranks, inputs, dtype, op);
      }
    }
  }
}

TEST_CASE("the bits do not depend on the pool, the chunks, the window, the threads or encryption") {
  const auto [reducers, environment] = GENERATE(table<int, test::Environment>({
      {1, {{"ALLSUM_CHUNK", "1M"}}},
      {3, {{"ALLSUM_THREADS", "3"}}},
      {3, {{"ALLSUM_CHUNK", "1000"}, {"ALLSUM_WINDOW", "1000"}}},
      {2, {{"ALLSUM_CHUNK", "104"}, {"ALLSUM_WINDOW", "728"}, {"ALLSUM_THREADS", "2"}}},
      {2, {{"ALLSUM_TOKEN", "secret"}, {"ALLSUM_ENCRYPT", "1"}}},
  }));
  const test::ScopedEnvironment scope(environment);
  test::Pool pool(reducers, {"--threads", "3"});
  test::Ranks ranks(pool.servers(), 4);
  check_allreduce(ranks, reference::make_inputs(Dtype::kFloat32, 4, 300'001), Dtype::kFloat32, Op::kAvg);
}

TEST_CASE("a large call loads every reducer alike, and a small one goes to one") {
  const auto chunks = test::fixed_chunks();
  test::Pool pool(3);
  test::Ranks ranks(pool.servers(), 2);
  const auto received = [&](size_t reducer) { return pool[reducer].metric("allsum_received_bytes_total"); };

  check_allreduce(ranks, {Bytes(1000, std::byte{1}), Bytes(1000, std::byte{2})}, Dtype::kUint8, Op::kSum);
  CHECK(std::max({received(0), received(1), received(2)}) == 2000);
  CHECK(pool.metric("allsum_received_bytes_total") == 2000);

  check_allreduce(ranks, {Bytes(600'000, std::byte{3}), Bytes(600'000, std::byte{4})}, Dtype::kUint8,
                  Op::kSum);
  for (size_t reducer = 0; reducer < 3; ++reducer) CHECK(std::abs(received(reducer) - 400'000) < 20'000);
  CHECK(ranks[0].counters().bytes_sent == 601'000);
  CHECK(ranks[1].counters().bytes_received == 601'000);
}

TEST_CASE("many calls in flight finish in order, whichever thread waits") {
  const test::ScopedEnvironment small(
      {{"ALLSUM_CHUNK", "256"}, {"ALLSUM_WINDOW", "4K"}, {"ALLSUM_THREADS", "2"}});
  test::Pool pool(2);
  test::Ranks ranks(pool.servers(), 3);
  std::mt19937 random(7);
  std::vector<std::vector<Bytes>> buffers;
  std::vector<Bytes> expected;
  for (int call = 0; call < 500; ++call) {
    buffers.push_back(reference::make_inputs(Dtype::kInt32, 3, random() % 3 == 0 ? 1 : random() % 700, call));
    expected.push_back(reference::fold(Dtype::kInt32, Op::kSum, buffers.back()));
  }
  std::vector<std::vector<Request>> requests(3);
  ranks.run([&](Communicator& comm, int rank) {
    for (auto& call : buffers) {
      Bytes& buffer = call[rank];
      requests[rank].push_back(
          comm.iallreduce(buffer.data(), buffer.data(), buffer.size() / 4, ALLSUM_INT32, ALLSUM_SUM));
    }
  });
  for (int rank = 0; rank < 3; ++rank) {
    requests[rank].back().wait();
    for (size_t call = 0; call < buffers.size(); ++call) {
      REQUIRE(requests[rank][call].test());
      REQUIRE(buffers[call][rank] == expected[call]);
    }
  }
}

TEST_CASE("the other collectives are exact, in place and not") {
  const test::ScopedEnvironment small(test::Environment{{"ALLSUM_CHUNK", "512"}});
  test::Pool pool(2);
  const int world = GENERATE(1, 3);
  test::Ranks ranks(pool.servers(), world);
  for (const size_t count : {0, 1, 127, 129, 1000}) {
    for (const bool in_place : {false, true}) {
      CAPTURE(world, count, in_place);
      const size_t bytes = 4 * count;
      const int root = world - 1;
      const auto inputs = reference::make_inputs(Dtype::kInt32, world, world * count, count);
      const Bytes sum = reference::fold(Dtype::kInt32, Op::kSum, inputs);
      Bytes gathered;
      for (int rank = 0; rank < world; ++rank)
        std::ranges::copy(part_of(inputs[rank], rank, bytes), std::back_inserter(gathered));

      std::vector<std::array<Bytes, 4>> results(world);
      ranks.run([&](Communicator& comm, int rank) {
        auto& [scattered, all, broadcast, reduced] = results[rank];
        results[rank].fill(in_place ? inputs[rank] : Bytes(world * bytes, std::byte{0x5a}));
        const auto in = [&](const Bytes& out) { return (in_place ? out : inputs[rank]).data(); };
        (void)comm.ireduce_scatter(in(scattered), scattered.data() + rank * bytes, count, ALLSUM_INT32,
                                   ALLSUM_SUM);
        (void)comm.iallgather(in(all) + rank * bytes, all.data(), count, ALLSUM_INT32);
        (void)comm.ibroadcast(rank == root ? in(broadcast) : nullptr, broadcast.data(), world * count,
                              ALLSUM_INT32, root);
        (void)comm.ireduce(in(reduced), rank == root ? reduced.data() : nullptr, world * count, ALLSUM_INT32,
                           ALLSUM_SUM, root);
        comm.barrier();
      });
      for (int rank = 0; rank < world; ++rank) {
        REQUIRE(part_of(results[rank][0], rank, bytes) == part_of(sum, rank, bytes));
        REQUIRE(results[rank][1] == gathered);
        REQUIRE(results[rank][2] == inputs[root]);
      }
      REQUIRE(results[root][3] == sum);
    }
  }
}

TEST_CASE("the wrapper takes each collective's type from its pointers") {
  using Four = std::array<int64_t, 4>;
  test::Pool pool(1);
  test::Ranks ranks(pool.servers(), 2);
  const bool blocking = GENERATE(false, true);
  const std::array<Four, 2> inputs = {{{1, -2, 3, int64_t{1} << 40}, {10, 20, -30, 40}}};
  std::array<std::array<Four, 5>, 2> results{};
  ranks.run([&](Communicator& comm, int rank) {
    const int64_t* in = inputs[rank].data();
    auto& [summed, scattered, gathered, broadcast, reduced] = results[rank];
    if (blocking) {
      comm.allreduce(in, summed.data(), 4);
      comm.reduce_scatter(in, scattered.data(), 2, ALLSUM_MAX);
      comm.allgather(in, gathered.data(), 2);
      comm.broadcast(in, broadcast.data(), 4, 1);
      comm.reduce(in, reduced.data(), 4, ALLSUM_MIN, 1);
    } else {
      (void)comm.iallreduce(in, summed.data(), 4);
      (void)comm.ireduce_scatter(in, scattered.data(), 2, ALLSUM_MAX);
      (void)comm.iallgather(in, gathered.data(), 2);
      (void)comm.ibroadcast(in, broadcast.data(), 4, 1);
      comm.ireduce(in, reduced.data(), 4, ALLSUM_MIN, 1).wait();
    }
  });
  const Four sum = {11, 18, -27, inputs[0][3] + 40};
  const Four gathered = {1, -2, 10, 20};
  CHECK(results[0] == std::array{sum, Four{10, 20}, gathered, inputs[1], Four{}});
  CHECK(results[1] == std::array{sum, Four{3, inputs[0][3]}, gathered, inputs[1], Four{1, -2, -30, 40}});
}

TEST_CASE("a barrier waits for the last rank") {
  test::Pool pool(1);
  test::Ranks ranks(pool.servers(), 2);
  const Request first = ranks[0].ibarrier();
  CHECK_FALSE(first.wait_for(std::chrono::milliseconds(100)));
  ranks[1].barrier();
  CHECK(first.wait_for(std::chrono::seconds(60)));
}

TEST_CASE("zero blocks stay off the wire, and -0.0 stays on it") {
  const auto chunks = test::fixed_chunks();
  test::Pool pool(2);
  test::Ranks ranks(pool.servers(), 3);
  constexpr size_t kRow = 2048;
  constexpr size_t kRows = 200;
  std::mt19937 random(3);
  std::vector<Bytes> inputs(3, Bytes(kRows * kRow - 12));
  for (size_t rank = 0; rank < 3; ++rank) {
    const Bytes dense = reference::make_input(Dtype::kFloat32, rank, inputs[rank].size() / 4);
    for (int touched = 0; touched < 10; ++touched) {
      const size_t at = touched == 0 ? dense.size() - 100 : random() % (kRows - 1) * kRow;
      std::memcpy(&inputs[rank][at], &dense[at], std::min(kRow, dense.size() - at));
    }
    inputs[rank][7 * kRow + 3] = std::byte{0x80};
  }
  for (const Op op : {Op::kSum, Op::kProd, Op::kMax, Op::kMin, Op::kAvg})
    check_allreduce(ranks, inputs, Dtype::kFloat32, op);

  const allsum_counters counters = ranks[0].counters();
  CHECK(counters.bytes_sent + counters.zero_bytes_skipped == 5 * inputs[0].size());
  CHECK(counters.bytes_sent <= 5 * 11 * kRow);
  CHECK(counters.bytes_received <= 5 * 31 * kRow);

  const test::ScopedEnvironment dense(test::Environment{{"ALLSUM_SKIP_ZEROS", "off"}});
  test::Ranks others(pool.servers(), 3);
  check_allreduce(others, inputs, Dtype::kFloat32, Op::kSum);
  CHECK(others[0].counters().bytes_sent == inputs[0].size());
  CHECK(others[0].counters().bytes_received == inputs[0].size());
}
