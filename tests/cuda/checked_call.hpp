// One call on GPU buffers and the check of its result. It uses only the CUDA runtime, so it runs on the fake
// CUDA and on a GPU alike. Failures throw std::runtime_error, not Catch2's, so any thread may use it.
#pragma once

#include <allsum/cuda.h>
#include <cuda_runtime_api.h>

#include <memory>
#include <string>

#include "tests/support/reference.hpp"

namespace allsum::test {

using proto::Dtype;
using proto::Kind;
using proto::Op;

void expect(bool condition, const std::string& what);
void ok(allsum_status status);
void ok(cudaError_t error);

using Memory = std::unique_ptr<std::byte, cudaError_t (*)(void*)>;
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
};

class CheckedCall {
 public:
  CheckedCall(const CallSpec& spec, allsum_cuda_comm* comm);

  // Queues the input's copy to the GPU, the call, and the result's copy back, with no wait on the host.
  void queue(cudaStream_t stream);
  // Like queue(), but returns the call's status.
  allsum_status try_to_queue(cudaStream_t stream);
  // Checks the result, and that no other byte has changed. The stream must have finished.
  void verify() const;
  std::span<const std::byte> result() const { return {host_.get() + recv_at_, recv_bytes_}; }

 private:
  allsum_status queue_collective(cudaStream_t stream) const;
  reference::Bytes input_of(int rank) const;
  reference::Bytes wanted() const;

  CallSpec spec_;
  allsum_cuda_comm* comm_;
  int rank_;
  int world_size_;
  // One allocation holds both buffers, with guard margins around them.
  size_t send_at_, recv_at_, recv_bytes_;
  reference::Bytes before_;
  Memory host_, spare_, device_;
};

// Queues all on the streams in turn, then waits for them and verifies each.
void run_checked_calls(std::span<const CallSpec> specs, allsum_cuda_comm* comm,
                       std::span<const cudaStream_t> streams);

// Counts around the borders of shards, slices and the ring of slots; in place and not; sum and average.
std::vector<CallSpec> allreduce_specs(size_t slice_bytes, size_t slots, int gpus);
std::vector<CallSpec> other_collective_specs(size_t slice_bytes, int world_size);

}  // namespace allsum::test
