#include <algorithm>
#include <cstdio>

#include "tests/nccl/driver/algorithms.hpp"
#include "tests/support/reference.hpp"

namespace allsum::driver {
namespace {

constexpr int kTypes = 12;
constexpr int kOperators = 4;  // NCCL sends an average as a sum

void sum_through(Chain& group, const FileBootstrap& world, size_t count) {
  std::vector<float> values = make_values(world.rank(), count);
  group.allreduce(std::as_writable_bytes(std::span(values)));
  expect_sums(values, world.size());
}

bool supports(const FakeNccl& fake, int dtype, int op) {
  int supported = -1;
  fake.collnet([&](const auto& t) { return t.reduce_support(dtype, op, &supported); });
  return supported != 0;
}

// Every type and operator, in calls padded with NaN and with what earlier calls left.
DRIVER_SCENARIO("every-type") {
  FakeNccl fake;
  Chain group(fake, world, {.call_bytes = 32 << 10});
  std::ranges::fill(group.memory(), std::byte{0xff});
  expect(!supports(fake, kTypes, 0) && !supports(fake, -1, 0) && !supports(fake, 0, 5),
         "unknown numbers refused");
  for (int t = 0; t < kTypes; ++t) {
    for (int o = 0; o < kOperators; ++o) {
      expect(supports(fake, t, o), "support for every type and operator");
      const auto dtype = static_cast<proto::Dtype>(t);
      const auto op = static_cast<proto::Op>(o);
      const auto inputs = reference::make_inputs(dtype, world.size(), o == 0 ? 4500 : 1 + 100 * (o - 1), t);
      reference::Bytes values = inputs[member_of(world)];
      group.allreduce(values, dtype, op);
      const std::string difference = reference::difference(dtype, values, reference::fold(dtype, op, inputs));
      expect(difference.empty(), difference.c_str());
    }
  }
}

// WIRE CALL_BYTES [TUNABLE]: fp32 sums in slices of that size must take WIRE, and all else must stay exact.
// With TUNABLE, CollNet is also started as NCCL 2.30 does.
DRIVER_SCENARIO("wires") {
  using proto::Dtype, proto::Op, proto::Wire;
  const auto wire = static_cast<Wire>(arguments.at(0));
  const size_t call_bytes = arguments.at(1);
  FakeNccl fake;
  if (void* unused = nullptr; arguments.size() > 2)
    check(fake.library.table<abi::CollNetV12>("ncclCollNetPlugin_v12").init(&unused, 1, print_log));
  Chain group(fake, world, {.call_bytes = call_bytes});
  const auto expect_fold = [&](Dtype dtype, Op op, size_t count, Wire taken) {
    // What earlier calls may have left, right up to the last real value.
    constexpr std::array kStale = {0x7f7f'ffffU, 0xffff'ffffU, 0x7f80'0000U, 0xff7f'0000U};
    const std::span words(reinterpret_cast<uint32_t*>(group.memory().data()), 2 * call_bytes / 4);
    for (size_t i = 0; i < words.size(); ++i) words[i] = kStale[(i + world.rank()) % kStale.size()];
    const auto inputs = reference::make_inputs(dtype, world.size(), count, count);
    reference::Bytes values = inputs[member_of(world)];
    group.allreduce(values, dtype, op);
    const std::string difference =
        reference::difference(dtype, values, reference::fold(dtype, op, inputs, taken));
    expect(difference.empty(), difference.c_str());
  };
  expect_fold(Dtype::kFloat32, Op::kSum, call_bytes / sizeof(float) + 1001, wire);
  expect_fold(Dtype::kFloat32, Op::kMax, 1001, Wire::kExact);
  for (const Dtype dtype : {Dtype::kBfloat16, Dtype::kFloat16, Dtype::kFloat64, Dtype::kInt32})
    expect_fold(dtype, Op::kSum, 1001, Wire::kExact);
  // A short call on one channel, and on the eight that a group of calls can give it.
  for (const size_t channels : {1, 8}) {
    group.shape.call_bytes = channels * (32 << 10);
    expect_fold(Dtype::kFloat32, Op::kSum, (64 << 10) / sizeof(float) - 1, Wire::kExact);
  }
}

// COUNT CALL_BYTES QUEUES: two groups at once, as for two network cards, and a sum through each.
DRIVER_SCENARIO("chain") {
  const ChainShape shape{.call_bytes = arguments.at(1), .queues = arguments.at(2)};
  FakeNccl fake;
  Chain first(fake, world, shape);
  Chain second(fake, world, shape);
  sum_through(second, world, arguments.at(0));
  sum_through(first, world, arguments.at(0));
}

// Sums through the reducers or, if the plugin declines, around the ring, as NCCL would. Prints which.
void sum_either_way(FileBootstrap& world) {
  constexpr size_t kCount = 100'000;
  FakeNccl fake;
  std::optional<Chain> group;
  const bool offered = !fake.devices(Table::kCollNet).empty();
  if (offered && error_of([&] { group.emplace(fake, world); }) == abi::Result::kSuccess) {
    sum_through(*group, world, kCount);
    puts("reducers");
    return;
  }
  Neighbours ring(fake, world, kRingBufferBytes);
  std::vector<float> values = make_values(world.rank(), kCount);
  ring_allreduce(ring, world, values);
  expect_sums(values, world.size());
  puts("ring");
}

// [COMMUNICATORS]
DRIVER_SCENARIO("either-way") {
  for (size_t left = arguments.empty() ? 1 : arguments[0]; left > 0; --left) sum_either_way(world);
}

// ABSENT: that rank hands out its handle and never connects. The others must all give up.
DRIVER_SCENARIO("absent-member") {
  FakeNccl fake;
  if (world.rank() != arguments.at(0)) {
    expect(error_of([&] { connect_group(fake, world); }) != abi::Result::kSuccess, "connect to fail");
    world.barrier();
    return;
  }
  const Listening ours(fake, Table::kCollNet);
  world.all_gather(ours.handle);
  world.barrier();
}

// As NCCL 2.21 to 2.23 do in a CUDA graph: a call on memory that regMr refused, and deregMr of its null
// region.
DRIVER_SCENARIO("refused-region") {
  FakeNccl fake;
  Chain group(fake, world);
  std::byte* in = group.memory().data();
  const auto post = [&](bool registered) {
    group.post_allreduce(0, in, in + 1, 1, proto::Dtype::kInt8, proto::Op::kSum, registered);
  };
  expect(error_of([&] { post(false); }) == abi::Result::kInvalidUsage, "the call to be refused");
  *in = static_cast<std::byte>(world.rank() + 2);
  if (world.rank() == 1) world.barrier();
  post(true);
  group.deregister(nullptr);
  if (world.rank() == 0) world.barrier();
  group.wait();
  expect(in[1] == std::byte{5}, "the call in flight to finish");
}

// Sums until the test says so, and once more.
DRIVER_SCENARIO("chain-until-told") {
  FakeNccl fake;
  Chain group(fake, world);
  for (float told = 0; told == 0;) {
    told = world.has_file("enough") ? 1 : 0;
    group.allreduce(std::as_writable_bytes(std::span(&told, 1)));
    sum_through(group, world, 1'000'000);
    puts("summing");
  }
}

// Sums until something fails. With ABORTER, that rank tears down with 64 calls posted.
DRIVER_SCENARIO("endless-chain") {
  const ChainShape shape{.call_bytes = 64 << 10, .queues = 8};
  FakeNccl fake;
  Chain group(fake, world, shape);
  sum_through(group, world, 300'000);
  world.barrier();
  puts("summing");
  while (arguments.empty()) sum_through(group, world, 1'000'000);
  // The aborter's calls carry stale bytes, and may all finish before it tears down.
  for (std::vector<std::byte> unchecked(4'000'000, std::byte{1}); arguments[0] != world.rank();)
    group.allreduce(unchecked);
  for (size_t call = 0; call < 64; ++call) {
    std::byte* in = &group.memory()[call * shape.call_bytes];
    group.post_allreduce(call % shape.queues, in, in + shape.buffer_bytes() / 2,
                         shape.call_bytes / sizeof(float), proto::Dtype::kFloat32);
  }
}

}  // namespace
}  // namespace allsum::driver
