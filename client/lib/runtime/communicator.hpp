#pragma once

#include <atomic>
#include <deque>
#include <future>
#include <memory>
#include <optional>

#include "client/lib/core/council.hpp"
#include "client/lib/runtime/context.hpp"
#include "client/lib/runtime/socket_control_io.hpp"
#include "client/lib/runtime/usage_meter.hpp"
#include "common/host/bell.hpp"

namespace allsum::client {

inline constexpr const char* kAbortedText = "the communicator was aborted";
inline constexpr const char* kExitingText = "the process is exiting with calls in flight";

// One rank of one job on the reducers: the CallQueue, its lanes on the Context's I/O threads, and Membership
// on the control thread, which sends heartbeats and handles a failover whatever the user's threads are doing.
class Communicator {
 public:
  explicit Communicator(RuntimeSettings settings);
  ~Communicator();

  // Waits until the job has started. If false, the CallQueue has the failure.
  bool wait_until_started() { return has_started_.get(); }
  // Waits for up to `limit`, and says whether the job has still neither started nor failed.
  bool is_starting(Duration limit) const { return has_started_.wait_for(limit) != std::future_status::ready; }
  // Once it has started: whether there are ranks to combine.
  bool shares_hosts() const { return shares_hosts_; }
  // The bell is rung whenever a call finishes or the communicator ends, until it has stopped.
  void set_bell(host::Bell& bell) { bell_ = &bell; }

  // See Tuning::set_pool_share. Like any balance, it takes effect some chunks later.
  void set_pool_share(double share) const {
    requested_pool_share_ = share;
    doorbell_.ring();
  }
  bool has_pool_share() const {
    return settings_.rank != 0 || (requested_pool_share_ == 0 && call_queue_.has_latest_balance());
  }

  // Both return once no buffer is in use. They may be called again, and from several threads.
  void abort();
  void close();

  // The same without waiting. All calls must have finished.
  void begin_close() { request_stop(StopRequest::kClose); }
  // Starts to end it, on all ranks, with `failure`. For one thread only.
  void begin_failing(const proto::Failure& failure);
  // Starts to close, but aborts unfinished calls: their buffers may not outlive the process's exit hooks.
  void begin_exit();
  void wait_until_stopped() const { std::shared_future(has_stopped_).wait(); }

  const RuntimeSettings& settings() const { return settings_; }
  CallQueue& call_queue() { return call_queue_; }
  const CallQueue& call_queue() const { return call_queue_; }
  Roster& roster() { return membership_.roster(); }
  Council& council() { return council_; }
  const CommCounters& counters() const { return counters_; }

 private:
  enum class StopRequest { kNone, kClose, kExit, kAbort, kFail };

  void request_stop(StopRequest request);
  void watch(std::vector<pollfd>& entries);
  std::optional<Duration> step(std::span<const pollfd> entries);
  void run_membership();

  RuntimeSettings settings_;
  std::shared_ptr<Context> context_ = Context::get();
  CommCounters counters_;
  net::Doorbell doorbell_;
  std::atomic<host::Bell*> bell_ = nullptr;
  CallQueue call_queue_;
  std::deque<LaneGroup> lane_groups_;
  std::atomic<StopRequest> stop_request_ = StopRequest::kNone;
  mutable std::atomic<double> requested_pool_share_ = 0;
  proto::Failure requested_failure_;  // with kFail
  bool shares_hosts_ = false;
  std::optional<std::promise<bool>> started_{std::in_place};  // until it is set
  std::shared_future<bool> has_started_ = started_->get_future();
  std::shared_future<void> has_stopped_;

  // For the control thread.
  AwakeTime awake_;
  SocketControlIo io_{settings_, call_queue_, lane_groups_};
  Membership membership_;
  UsageMeter usage_meter_{settings_, call_queue_, membership_};

  PoolCouncil council_{settings_, call_queue_, membership_.roster()};
};

}  // namespace allsum::client
