// The outcome of every call. Any thread may use it, and it never calls CUDA.
//
// A call is good if the GPU is seen to finish it before any failure on the node is seen. That is sound
// because anything that can spoil a result (an NCCL abort, an early release) is done only after fail().
#pragma once

#include <unistd.h>

#include <atomic>
#include <cstdlib>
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

  // How many calls have finished well.
  uint64_t good() {
    const auto lock = refresh();
    return good_;
  }

  // Only the first failure is kept.
  void fail(const GpuFailure& failure) {
    const auto lock = refresh();
    if (failure_) return;
    failure_ = failure;
    shared_.publish(failure);
    exit_if_asked();
  }

  // Like fail(), but the neighbours are not told. It is for when none of them has a call unfinished.
  void end(const GpuFailure& why) {
    const std::lock_guard lock(mutex_);
    if (!failure_) {
      failure_ = why;
      failure_->spares_node = true;
    }
    has_been_ended_ = true;
    shared_.set_may_exit(false);
  }
  bool has_been_ended() const { return has_been_ended_; }

  bool failed() {
    const auto lock = refresh();
    return failure_.has_value();
  }

  // Only after failed() has said so. It never changes once set, so no lock is needed.
  const GpuFailure& failure() const { return *failure_; }

  void throw_if_failed() {
    if (failed()) throw GpuFailure(failure());
  }

  // If enabled, a failure with a call unfinished ends the process before any other thread learns of it.
  void set_exit_on_failure(bool enabled) {
    const std::lock_guard lock(mutex_);
    exit_on_failure_ = enabled;
    shared_.set_may_exit(enabled && !failure_);
  }

  bool exits_on_failure() {
    const std::lock_guard lock(mutex_);
    return exit_on_failure_;
  }

  // Call this before aborting NCCL, which may let the neighbours' streams go on with garbage.
  void wait_for_neighbours_to_exit() {
    constexpr Seconds kLimit{2};  // a neighbour's process may be stopped
    const PollBackoff backoff;
    while (shared_.neighbour_may_exit() && backoff.waited() < kLimit) backoff.sleep();
  }

  // Whether the call finishes well within `limit`. Throws the GpuFailure if it never will.
  bool wait(uint64_t call, Seconds limit) {
    require(call > 0 && call <= accepted_, "there is no call ", call, " on this communicator");
    for (const PollBackoff backoff;; backoff.sleep()) {
      const auto lock = refresh();
      if (call <= good_) return true;
      if (failure_) throw GpuFailure(*failure_);
      if (backoff.waited() >= limit) return false;
    }
  }

 private:
  // Takes the lock, and brings `good_` and `failure_` up to date.
  std::unique_lock<std::mutex> refresh() {
    std::unique_lock lock(mutex_);
    if (failure_) return lock;
    const uint64_t finished = finished_.read(good_);  // read first: a failure may spoil later calls
    failure_ = shared_.neighbours_failure();
    if (failure_) {
      exit_if_asked();
    } else if (finished != good_) {
      shared_.set_finished(good_ = finished);
    }
    return lock;
  }

  // With no call unfinished no stream is at risk, and the next call returns the failure.
  void exit_if_asked() {
    if (!exit_on_failure_ || good_ == accepted_) return shared_.set_may_exit(false);
    const std::string line = cat("allsum: ending the process of rank ", rank_,
                                 " before its GPU uses a failed call's result: ", failure_->what(), "\n");
    // Avoid stdio and exit handlers, which may wait for a thread that is waiting for the stream.
    std::ignore = write(STDERR_FILENO, line.data(), line.size());
    std::_Exit(EXIT_FAILURE);
  }

  int rank_;
  NodeSharedState& shared_;
  const ProgressCounter& finished_;
  std::atomic<uint64_t> accepted_ = 0;
  std::atomic<bool> has_been_ended_ = false;
  std::mutex mutex_;
  uint64_t good_ = 0;
  bool exit_on_failure_ = false;
  std::optional<GpuFailure> failure_;
};

}  // namespace allsum::cuda
