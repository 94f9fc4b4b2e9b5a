#include "client/cuda/ledger.hpp"

namespace allsum::cuda {

void Ledger::refresh() {
  if (failure_) return;
  const uint64_t finished = finished_.read(good_);  // before the look at the board
  failure_ = board_.neighbours_failure();
  if (failure_ || finished == good_) return;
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
