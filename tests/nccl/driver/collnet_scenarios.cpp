#include <algorithm>
#include <cstdio>

#include "tests/nccl/driver/algorithms.hpp"
#include "tests/nccl/driver/scenarios.hpp"
#include "tests/support/reference.hpp"

namespace allsum::driver {
namespace {

constexpr int kTypes = 12;
constexpr int kOperators = 4;  // NCCL sends an average as a sum

void sum_through(Comm& group, const ChainShape& shape, const Job& job, size_t count) {
  std::vector<float> values = make_values(job.rank(), count);
  chain_allreduce(group, shape, std::as_writable_bytes(std::span(values)), proto::Dtype::kFloat32,
                  proto::Op::kSum);
  expect_sums(values, job.size());
}

// Every type and operator, in calls padded with NaN and with what earlier calls left.
void every_type(Job& job, const Arguments& /*arguments*/) {
  const ChainShape shape{.call_bytes = 32 << 10};
  Host host;
  Comm group(host, Role::kGroup, connect_group(host, job), shape.buffer_bytes());
  std::ranges::fill(group.memory(), std::byte{0xff});
  expect(!host.supports(kTypes, 0) && !host.supports(-1, 0) && !host.supports(0, 5),
         "unknown numbers refused");
  for (int t = 0; t < kTypes; ++t) {
    for (int o = 0; o < kOperators; ++o) {
      expect(host.supports(t, o), "support for every type and operator");
      const auto dtype = static_cast<proto::Dtype>(t);
      const auto op = static_cast<proto::Op>(o);
      const auto inputs = reference::make_inputs(dtype, job.size(), o == 0 ? 4500 : 1 + 100 * (o - 1), t);
      reference::Bytes values = inputs[member_of(job)];
      chain_allreduce(group, shape, values, dtype, op);
      const std::string difference = reference::difference(dtype, values, reference::fold(dtype, op, inputs));
      expect(difference.empty(), difference.c_str());
    }
  }
}

// COUNT CALL_BYTES QUEUES: two groups at once, as for two network cards, and a sum through each.
void chain(Job& job, const Arguments& arguments) {
  const ChainShape shape{.call_bytes = arguments.at(1), .queues = arguments.at(2)};
  Host host;
  Comm first(host, Role::kGroup, connect_group(host, job), shape.buffer_bytes());
  Comm second(host, Role::kGroup, connect_group(host, job), shape.buffer_bytes());
  sum_through(second, shape, job, arguments.at(0));
  sum_through(first, shape, job, arguments.at(0));
}

// Sums through the reducers or, if the plugin declines, around the ring, as NCCL would. Prints which.
void either_way(Job& job, const Arguments& /*arguments*/) {
  constexpr size_t kCount = 100'000;
  Host host;
  void* comm = nullptr;
  const bool offered = !host.devices(Table::kCollNet).empty();
  if (offered && error_of([&] { comm = connect_group(host, job); }) == abi::Result::kSuccess) {
    Comm group(host, Role::kGroup, comm, ChainShape().buffer_bytes());
    sum_through(group, {}, job, kCount);
    puts("reducers");
    return;
  }
  Neighbours ring(host, job, kRingBufferBytes);
  std::vector<float> values = make_values(job.rank(), kCount);
  ring_allreduce(ring, job, values);
  expect_sums(values, job.size());
  puts("ring");
}

// ABSENT: that rank hands out its handle and never connects. The others must all give up.
void absent_member(Job& job, const Arguments& arguments) {
  Host host;
  if (job.rank() != arguments.at(0)) {
    expect(error_of([&] { connect_group(host, job); }) != abi::Result::kSuccess, "connect to fail");
    job.barrier();
    return;
  }
  Handle handle{};
  void* listener = host.listen(Table::kCollNet, handle);
  job.all_gather(handle);
  job.barrier();
  host.close_listen(Table::kCollNet, listener);
}

// As NCCL 2.21 to 2.23 do in a CUDA graph: a call on memory that regMr refused, and deregMr of its null
// region.
void refused_region(Job& job, const Arguments& /*arguments*/) {
  Host host;
  void* comm = connect_group(host, job);
  Comm group(host, Role::kGroup, comm, 2);
  std::byte* in = group.memory().data();
  expect(error_of([&] { host.iallreduce(comm, in, in + 1, 1, 0, 0, nullptr); }) == abi::Result::kInvalidUsage,
         "the call to be refused");
  *in = static_cast<std::byte>(job.rank() + 2);
  if (job.rank() == 1) job.barrier();
  group.post_allreduce(0, in, in + 1, 1, 0, 0);
  host.dereg_mr(Table::kCollNet, comm, nullptr);
  if (job.rank() == 0) job.barrier();
  group.wait();
  expect(in[1] == std::byte{5}, "the call in flight to finish");
}

// Sums until the test says that it has killed a reducer, and once more.
void chain_until_told(Job& job, const Arguments& /*arguments*/) {
  const ChainShape shape;
  Host host;
  Comm group(host, Role::kGroup, connect_group(host, job), shape.buffer_bytes());
  for (bool last = false; !last;) {
    last = job.all_gather({std::byte{job.has_file("killed")}}).front()[0] != std::byte{0};
    sum_through(group, shape, job, 1'000'000);
    puts("summing");
  }
}

// Sums until something fails. With ABORTER, that rank tears down with 64 calls posted.
void endless_chain(Job& job, const Arguments& arguments) {
  const ChainShape shape{.call_bytes = 64 << 10, .queues = 8};
  Host host;
  Comm group(host, Role::kGroup, connect_group(host, job), shape.buffer_bytes());
  sum_through(group, shape, job, 300'000);
  job.barrier();
  puts("summing");
  while (arguments.empty() || arguments[0] != job.rank()) sum_through(group, shape, job, 1'000'000);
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
