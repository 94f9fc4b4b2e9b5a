// All-reduce as NCCL drives it through each table, with this thread doing the GPU's part too.
#pragma once

#include "proto/types.hpp"
#include "tests/nccl/driver/comms.hpp"

namespace allsum::driver {

// Whole numbers that differ by rank and position, and whose sums are exact in fp32.
std::vector<float> make_values(size_t rank, size_t count);
void expect_sums(std::span<const float> sums, size_t ranks);

// One channel of Ring with the Simple protocol: a 4 MiB buffer a connection, holding four messages of up to
// 1 MiB. Each message is sent on only once it has been received and summed. `values` is summed in place.
constexpr size_t kRingBufferBytes = 4 << 20;
void ring_allreduce(Neighbours& ring, const FileBootstrap& world, std::span<float> values);

// CollNetChain: eight steps deep in each queue, every call padded to one size with whatever the buffer held.
struct ChainShape {
  static constexpr size_t kSteps = 8;

  size_t call_bytes = 256 << 10;
  size_t queues = 1;  // NCCL's groups of eight channels

  size_t buffer_bytes() const { return 2 * kSteps * queues * call_bytes; }
};

struct Chain : Comm {
  Chain(FakeNccl& fake, FileBootstrap& world, ChainShape sizes = {})
      : Comm(fake, CommRole::kGroup, connect_group(fake, world), sizes.buffer_bytes()), shape(sizes) {}
  void allreduce(std::span<std::byte> values, proto::Dtype dtype = proto::Dtype::kFloat32,
                 proto::Op op = proto::Op::kSum);

  ChainShape shape;  // its calls may be made shorter
};

}  // namespace allsum::driver
