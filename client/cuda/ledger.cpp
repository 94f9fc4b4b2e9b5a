#include "client/cuda/ledger.hpp"

#include <unistd.h>

#include <cstdlib>
#include <tuple>

#include "client/cuda/patience.hpp"

namespace allsum::cuda {
namespace {

// A neighbour that is stopped must not hold up an abort for long.
constexpr Seconds kGraceForNeighbours{2};

}  // namespace

void Ledger::refresh() {
  if (failure_) return;
  const uint64_t finished = finished_.read(good_);  // before the look at the board
  failure_ = board_.neighbours_failure();
  if (failure_) return exit_if_asked();
  if (finished == good_) return;
  good_ = finished;
  board_.set_finished(good_);
}

uint64_t Ledger::good() {
  const std::lock_guard lock(mutex_);
  refresh();
  return good_;
}

void Ledger::fail(const Failure& failure) {
  const std::lock_guard lock(mutex_);
  refresh();
  if (failure_) return;
  failure_ = failure;
  board_.publish(failure);
  exit_if_asked();
}

void Ledger::set_exit_on_failure(bool enabled) {
  const std::lock_guard lock(mutex_);
  exit_on_failure_ = enabled;
  board_.set_may_exit(enabled && !failure_);
}

// With no call unfinished no stream is at risk, and the next call returns the failure.
void Ledger::exit_if_asked() {
  if (!exit_on_failure_ || good_ == accepted_) return board_.set_may_exit(false);
  const std::string line = cat("allsum: ending the process of rank ", rank_,
                               " before its GPU uses a failed call's result: ", failure_->what(), "\n");
  // Neither stdio nor exit handlers: they may wait for a thread that waits for the stream.
  std::ignore = write(STDERR_FILENO, line.data(), line.size());
  std::_Exit(EXIT_FAILURE);
}

void Ledger::let_neighbours_exit() {
  const Patience patience;
  while (board_.neighbour_may_exit() && patience.waited() < kGraceForNeighbours) patience.nap();
}

bool Ledger::failed() {
  const std::lock_guard lock(mutex_);
  refresh();
  return failure_.has_value();
}

void Ledger::throw_if_failed() {
  if (failed()) throw Failure(*failure_);  // it does not change once set
}

bool Ledger::test(uint64_t call) {
  const std::lock_guard lock(mutex_);
  refresh();
  if (call > good_ && failure_) throw Failure(*failure_);
  return call <= good_;
}

}  // namespace allsum::cuda
