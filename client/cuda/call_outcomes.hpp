// The outcome of every call. Any thread may use it, and it never calls CUDA.
//
// A call is good if the GPU is seen to have finished it before anything on the node is seen to have failed.
// Whatever can spoil a result (an abort, a stream released early) is done only after fail().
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
  uint64_t good();  // calls, from the first

  // The first one stays.
  void fail(const Failure& failure);
  bool failed();
  void throw_if_failed();

  // Whether a failure with a call unfinished ends the process, before any other thread learns of it.
  void set_exit_on_failure(bool enabled);
  // After a failure, and before an abort of NCCL, which may let the neighbours' streams go on with garbage.
  void wait_for_neighbours_to_exit();

  // Whether the call has finished well. Throws the Failure if it never will.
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
  std::optional<Failure> failure_;
};

}  // namespace allsum::cuda
