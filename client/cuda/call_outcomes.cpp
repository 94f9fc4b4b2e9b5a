#include "client/cuda/call_outcomes.hpp"

#include <unistd.h>

#include <cstdlib>
#include <tuple>

#include "client/cuda/poll_backoff.hpp"

namespace allsum::cuda {
namespace {

// The longest that an NCCL abort waits for a neighbour to exit, since its process may be stopped.
constexpr Seconds kGraceForNeighbours{2};

}  // namespace

void CallOutcomes::refresh() {
  if (failure_) return;
  const uint64_t finished = finished_.read(good_);  // read first: a failure may spoil later calls
  failure_ = shared_.neighbours_failure();
  if (failure_) return exit_if_asked();
  if (finished == good_) return;
  good_ = finished;
  shared_.set_finished(good_);
}

uint64_t CallOutcomes::good() {
  const std::lock_guard lock(mutex_);
  refresh();
  return good_;
}

void CallOutcomes::fail(const GpuFailure& failure) {
  const std::lock_guard lock(mutex_);
  refresh();
  if (failure_) return;
  failure_ = failure;
  shared_.publish(failure);
  exit_if_asked();
}

void CallOutcomes::set_exit_on_failure(bool enabled) {
  const std::lock_guard lock(mutex_);
  exit_on_failure_ = enabled;
  shared_.set_may_exit(enabled && !failure_);
}

// With no call unfinished no stream is at risk, and the next call returns the failure.
void CallOutcomes::exit_if_asked() {
  if (!exit_on_failure_ || good_ == accepted_) return shared_.set_may_exit(false);
  const std::string line = cat("allsum: ending the process of rank ", rank_,
                               " before its GPU uses a failed call's result: ", failure_->what(), "\n");
  // Avoid stdio and exit handlers, which may wait for a thread that is waiting for the stream.
  std::ignore = write(STDERR_FILENO, line.data(), line.size());
  std::_Exit(EXIT_FAILURE);
}

void CallOutcomes::wait_for_neighbours_to_exit() {
  const PollBackoff backoff;
  while (shared_.neighbour_may_exit() && backoff.waited() < kGraceForNeighbours) backoff.sleep();
}

bool CallOutcomes::failed() {
  const std::lock_guard lock(mutex_);
  refresh();
  return failure_.has_value();
}

void CallOutcomes::throw_if_failed() {
  if (failed()) throw GpuFailure(*failure_);  // failure_ never changes once set, so no lock is needed
}

bool CallOutcomes::test(uint64_t call) {
  const std::lock_guard lock(mutex_);
  refresh();
  if (call > good_ && failure_) throw GpuFailure(*failure_);
  return call <= good_;
}

}  // namespace allsum::cuda
