#pragma once

#include <atomic>
#include <condition_variable>
#include <cstdint>
#include <mutex>
#include <optional>

#include "common/base/time.hpp"
#include "proto/status.hpp"

namespace allsum::client {

// What has become of a communicator's calls, for any thread to ask or wait for. Calls are numbered from 1 and
// finish in order, until one failure ends all the rest.
class Outcomes {
 public:
  uint64_t posted_calls() const { return posted_calls_; }
  uint64_t finished_calls() const { return finished_calls_; }
  bool has_failed() const { return failed_; }
  const proto::Failure& failure() const { return failure_; }  // only once it has failed

  // kOk, kInProgress, or the status of failure().
  proto::Status test(uint64_t call) const {
    // No call finishes once `failed_` is set, so reading it first never shows a finished call as failed.
    const bool failed = failed_;
    if (call <= finished_calls_) return proto::Status::kOk;
    return failed ? failure_.status : proto::Status::kInProgress;
  }
  // With no limit it still returns, since a call that makes no progress is failed.
  proto::Status wait(uint64_t call, std::optional<Duration> limit) const {
    wait_until([&] { return call <= finished_calls_; }, limit);
    return test(call);
  }
  void wait_for_failure() const { wait(UINT64_MAX, std::nullopt); }

 protected:
  void wait_until(const auto& holds, std::optional<Duration> limit) const {
    wait_even_if_failed([&] { return failed_ || holds(); }, limit);
  }
  void wait_even_if_failed(const auto& is_settled, std::optional<Duration> limit) const {
    if (is_settled()) return;
    std::unique_lock lock(waiting_);
    limit ? void(changed_.wait_for(lock, *limit, is_settled)) : changed_.wait(lock, is_settled);
  }
  // To be called after a change that a thread may wait for.
  void notify() const {
    std::unique_lock lock(waiting_);  // or a thread that has just looked would miss it
    lock.unlock();
    changed_.notify_all();
  }
  // For one thread only. Later failures are ignored.
  void set_failure(proto::Failure failure) {
    if (failed_) return;
    failure_ = std::move(failure);
    failed_ = true;
  }

  std::atomic<uint64_t> posted_calls_ = 0;
  std::atomic<uint64_t> finished_calls_ = 0;

 private:
  proto::Failure failure_;
  std::atomic<bool> failed_ = false;
  mutable std::mutex waiting_;
  mutable std::condition_variable changed_;
};

}  // namespace allsum::client
