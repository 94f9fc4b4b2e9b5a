// The outcome of every call. Any thread may use it, and it never calls CUDA.
//
// A call is good if the GPU is seen to finish it before any failure on the node is seen. That is sound
// because anything that can spoil a result (an NCCL abort, an early release) is done only after fail().
#pragma once

#include <atomic>
#include <mutex>
#include <optional>

#include "client/cuda/node_shared_state.hpp"
#include "client/cuda/staging.hpp"

namespace allsum::cuda {

class CallOutcomes {
 public:
  CallOutcomes(int rank, NodeSharedState& shared, const ProgressCounter& finished)
      : rank_(rank), shared_(shared), finished_(finished) {}

  uint64_t accept() { return ++accepted_; }
  uint64_t accepted() const { return accepted_; }
  uint64_t good();  // how many calls have finished well

  // Only the first failure is kept.
  void fail(const GpuFailure& failure);
  bool failed();
  void throw_if_failed();

  // If enabled, a failure with a call unfinished ends the process before any other thread learns of it.
  void set_exit_on_failure(bool enabled);
  // Call this before aborting NCCL, which may let the neighbours' streams go on with garbage.
  void wait_for_neighbours_to_exit();

  // Whether the call has finished well. Throws the GpuFailure if it never will.
  bool test(uint64_t call);

 private:
  void refresh();
  void exit_if_asked();

  int rank_;
  NodeSharedState& shared_;
  const ProgressCounter& finished_;
  std::atomic<uint64_t> accepted_ = 0;
  std::mutex mutex_;
  uint64_t good_ = 0;
  bool exit_on_failure_ = false;
  std::optional<GpuFailure> failure_;
};

}  // namespace allsum::cuda
