#include <algorithm>
#include <cstdio>

#include "tests/nccl/driver/algorithms.hpp"
#include "tests/support/reference.hpp"

namespace allsum::driver {
namespace {

constexpr int kTypes = 12;
constexpr int kOperators = 4;  // NCCL sends an average as a sum

void sum_through(Comm& group, const ChainShape& shape, const FileBootstrap& world, size_t count) {
  std::vector<float> values = make_values(world.rank(), count);
  chain_allreduce(group, shape, std::as_writable_bytes(std::span(values)), proto::Dtype::kFloat32,
                  proto::Op::kSum);
  expect_sums(values, world.size());
}

// Every type and operator, in calls padded with NaN and with what earlier calls left.
void every_type(FileBootstrap& world, const Arguments& /*arguments*/) {
  const ChainShape shape{.call_bytes = 32 << 10};
  FakeNccl fake;
  Comm group(fake, CommRole::kGroup, connect_group(fake, world), shape.buffer_bytes());
  std::ranges::fill(group.memory(), std::byte{0xff});
  expect(!fake.supports(kTypes, 0) && !fake.supports(-1, 0) && !fake.supports(0, 5),
         "unknown numbers refused");
  for (int t = 0; t < kTypes; ++t) {
    for (int o = 0; o < kOperators; ++o) {
      expect(fake.supports(t, o), "support for every type and operator");
      const auto dtype = static_cast<proto::Dtype>(t);
      const auto op = static_cast<proto::Op>(o);
      const auto inputs = reference::make_inputs(dtype, world.size(), o == 0 ? 4500 : 1 + 100 * (o - 1), t);
      reference::Bytes values = inputs[member_of(world)];
      chain_allreduce(group, shape, values, dtype, op);
      const std::string difference = reference::difference(dtype, values, reference::fold(dtype, op, inputs));
      expect(difference.empty(), difference.c_str());
    }
  }
}

// COUNT CALL_BYTES QUEUES: two groups at once, as for two network cards, and a sum through each.
void chain(FileBootstrap& world, const Arguments& arguments) {
  const ChainShape shape{.call_bytes = arguments.at(1), .queues = arguments.at(2)};
  FakeNccl fake;
  Comm first(fake, CommRole::kGroup, connect_group(fake, world), shape.buffer_bytes());
  Comm second(fake, CommRole::kGroup, connect_group(fake, world), shape.buffer_bytes());
  sum_through(second, shape, world, arguments.at(0));
  sum_through(first, shape, world, arguments.at(0));
}

// Sums through the reducers or, if the plugin declines, around the ring, as NCCL would. Prints which.
void either_way(FileBootstrap& world, const Arguments& /*arguments*/) {
  constexpr size_t kCount = 100'000;
  FakeNccl fake;
  void* comm = nullptr;
  const bool offered = !fake.devices(Table::kCollNet).empty();
  if (offered && error_of([&] { comm = connect_group(fake, world); }) == abi::Result::kSuccess) {
    Comm group(fake, CommRole::kGroup, comm, ChainShape().buffer_bytes());
    sum_through(group, {}, world, kCount);
    puts("reducers");
    return;
  }
  Neighbours ring(fake, world, kRingBufferBytes);
  std::vector<float> values = make_values(world.rank(), kCount);
  ring_allreduce(ring, world, values);
  expect_sums(values, world.size());
  puts("ring");
}

// ABSENT: that rank hands out its handle and never connects. The others must all give up.
void absent_member(FileBootstrap& world, const Arguments& arguments) {
  FakeNccl fake;
  if (world.rank() != arguments.at(0)) {
    expect(error_of([&] { connect_group(fake, world); }) != abi::Result::kSuccess, "connect to fail");
    world.barrier();
    return;
  }
  Handle handle{};
  void* listener = fake.listen(Table::kCollNet, handle);
  world.all_gather(handle);
  world.barrier();
  fake.close_listen(Table::kCollNet, listener);
}

// As NCCL 2.21 to 2.23 do in a CUDA graph: a call on memory that regMr refused, and deregMr of its null
// region.
void refused_region(FileBootstrap& world, const Arguments& /*arguments*/) {
  FakeNccl fake;
  void* comm = connect_group(fake, world);
  Comm group(fake, CommRole::kGroup, comm, 2);
  std::byte* in = group.memory().data();
  expect(error_of([&] { fake.iallreduce(comm, in, in + 1, 1, 0, 0, nullptr); }) == abi::Result::kInvalidUsage,
         "the call to be refused");
  *in = static_cast<std::byte>(world.rank() + 2);
  if (world.rank() == 1) world.barrier();
  group.post_allreduce(0, in, in + 1, 1, 0, 0);
  fake.dereg_mr(Table::kCollNet, comm, nullptr);
  if (world.rank() == 0) world.barrier();
  group.wait();
  expect(in[1] == std::byte{5}, "the call in flight to finish");
}

// Sums until the test says that it has killed a reducer, and once more.
void chain_until_told(FileBootstrap& world, const Arguments& /*arguments*/) {
  const ChainShape shape;
  FakeNccl fake;
  Comm group(fake, CommRole::kGroup, connect_group(fake, world), shape.buffer_bytes());
  for (bool last = false; !last;) {
    last = world.all_gather({std::byte{world.has_file("killed")}}).front()[0] != std::byte{0};
    sum_through(group, shape, world, 1'000'000);
    puts("summing");
  }
}

// Sums until something fails. With ABORTER, that rank tears down with 64 calls posted.
void endless_chain(FileBootstrap& world, const Arguments& arguments) {
  const ChainShape shape{.call_bytes = 64 << 10, .queues = 8};
  FakeNccl fake;
  Comm group(fake, CommRole::kGroup, connect_group(fake, world), shape.buffer_bytes());
  sum_through(group, shape, world, 300'000);
  world.barrier();
  puts("summing");
  while (arguments.empty() || arguments[0] != world.rank()) sum_through(group, shape, world, 1'000'000);
  for (size_t call = 0; call < 64; ++call) {
    std::byte* in = &group.memory()[call * shape.call_bytes];
    group.post_allreduce(call % shape.queues, in, in + shape.buffer_bytes() / 2,
                         shape.call_bytes / sizeof(float), static_cast<int>(proto::Dtype::kFloat32),
                         static_cast<int>(proto::Op::kSum));
  }
}

}  // namespace

Scenarios collnet_scenarios() {
  return {{"every-type", every_type},         {"chain", chain},
          {"either-way", either_way},         {"absent-member", absent_member},
          {"refused-region", refused_region}, {"chain-until-told", chain_until_told},
          {"endless-chain", endless_chain}};
}

}  // namespace allsum::driver
