// One call on GPU buffers and the check of its result. It uses only the CUDA runtime, so it runs on the fake
// CUDA and on a GPU alike. Failures throw std::runtime_error, not Catch2's, so any thread may use it.
#pragma once

#include <allsum/cuda.h>
#include <cuda_runtime_api.h>

#include <array>
#include <memory>
#include <string>
#include <utility>

#include "tests/support/reference.hpp"

namespace allsum::test {

using proto::Dtype;
using proto::Kind;
using proto::Op;

void expect(bool condition, const std::string& what);
void ok(allsum_status status);
void ok(cudaError_t error);

using Memory = std::shared_ptr<std::byte>;
Memory on_gpu(size_t bytes);
Memory pinned(size_t bytes);

struct CallSpec {
  size_t count = 0;
  Kind kind = Kind::kAllReduce;
  Dtype dtype = Dtype::kFloat32;
  Op op = Op::kSum;
  bool in_place = false;
  int root = 0;
  uint64_t seed = 0;
  proto::Wire wire = proto::Wire::kExact;  // that it should take between nodes, whose ranks are in a row
  bool names_wire = false;
};

// A rank's two streams on its GPU, and its communicator.
struct GpuRank {
  explicit GpuRank(int gpu) {
    ok(cudaSetDevice(gpu));
    for (cudaStream_t& stream : streams) ok(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking));
  }
  GpuRank(const GpuRank&) = delete;
  ~GpuRank() {
    allsum_cuda_comm_destroy(comm);
    for (cudaStream_t stream : streams) {
      cudaStreamSynchronize(stream);
      cudaStreamDestroy(stream);
    }
  }

  allsum_status join(const allsum_options* options, const allsum_cuda_options* cuda_options) {
    allsum_cuda_comm* created = nullptr;
    const allsum_status status = allsum_cuda_comm_create(options, cuda_options, &created);
    return adopt(status, created);
  }

  allsum_status shrink() { return change_with(allsum_cuda_comm_shrink); }
  allsum_status regroup() { return change_with(allsum_cuda_comm_regroup); }
  allsum_status change_with(allsum_status (*function)(allsum_cuda_comm*, allsum_cuda_comm**)) {
    allsum_cuda_comm* next = nullptr;
    const allsum_status status = function(comm, &next);
    return adopt(status, next);
  }

  // Goes on with `next`, if there is one.
  allsum_status adopt(allsum_status status, allsum_cuda_comm* next) {
    if (next) allsum_cuda_comm_destroy(std::exchange(comm, next));
    rank = allsum_cuda_comm_rank(comm);
    world_size = allsum_cuda_comm_world_size(comm);
    return status;
  }

  // allsum_cuda_comm_change as "generation 1, gone [0 1], joined 0, last call 2".
  std::string change() const;

  allsum_cuda_counters counters() const {
    allsum_cuda_counters result{sizeof result};
    ok(allsum_cuda_comm_counters(comm, &result));
    return result;
  }

  allsum_status sum(const void* send, void* recv, size_t count) const {
    return allsum_cuda_allreduce(send, recv, count, ALLSUM_FLOAT32, ALLSUM_SUM, comm, streams[0]);
  }

  // Waits for the first stream, and throws if a call has failed.
  void finish() const {
    ok(cudaStreamSynchronize(streams[0]));
    ok(allsum_cuda_comm_error(comm));
  }

  // Queues the calls on the streams in turn, then waits for them and verifies each.
  void check_calls(const std::vector<CallSpec>& specs) const;

  allsum_cuda_comm* comm = nullptr;  // a test may destroy it and leave null
  std::array<cudaStream_t, 2> streams{};
  int rank = 0;
  int world_size = 0;
};

class CheckedCall {
 public:
  CheckedCall(const CallSpec& spec, const GpuRank& owner, size_t stream = 0);

  // Queues the input's copy to the GPU, the call, and the result's copy back, with no wait on the host.
  allsum_status queue();
  // Waits for the stream, and checks the result and that no other byte has changed.
  void verify() const;
  std::span<const std::byte> result() const { return {host_.get() + recv_at_, recv_bytes_}; }

 private:
  allsum_status queue_collective() const;
  reference::Bytes input_of(int rank) const;
  reference::Bytes wanted() const;

  CallSpec spec_;
  const GpuRank& owner_;
  cudaStream_t stream_;
  // One allocation holds both buffers, with guard margins around them.
  size_t send_at_, recv_at_, recv_bytes_;
  reference::Bytes before_;
  Memory host_, spare_, device_;
};

// Counts around the borders of shards, slices and the ring of slots; in place and not; sum and average.
std::vector<CallSpec> allreduce_specs(size_t slice_bytes, size_t slots, int gpus);
std::vector<CallSpec> narrow_wire_specs(size_t slice_bytes, int world_size);
std::vector<CallSpec> other_collective_specs(size_t slice_bytes, int world_size);

}  // namespace allsum::test
