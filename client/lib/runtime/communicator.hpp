#pragma once

#include <atomic>
#include <deque>
#include <future>
#include <memory>
#include <optional>

#include "client/lib/runtime/context.hpp"
#include "client/lib/runtime/socket_control_io.hpp"

namespace allsum::client {

// What stands behind an allsum_comm: the CallQueue, its lanes on the Context's I/O threads, and Membership on
// the control thread, which sends heartbeats and handles a failover whatever the user's threads are doing.
class Communicator {
 public:
  explicit Communicator(RuntimeSettings settings);
  ~Communicator();

  // Waits until the job has started. If false, the CallQueue has the failure.
  bool wait_until_started() { return has_started_.get(); }

  // Both return once no buffer is in use. They may be called again, and from several threads.
  void abort();
  void close();

  // Starts to close, but aborts unfinished calls: their buffers may not outlive the process's exit hooks.
  void begin_exit();
  void wait_until_stopped() const { std::shared_future(has_stopped_).wait(); }

  const CoreSettings& settings() const { return settings_; }
  CallQueue& call_queue() { return call_queue_; }
  const CallQueue& call_queue() const { return call_queue_; }
  const CommCounters& counters() const { return counters_; }

 private:
  enum class StopRequest { kNone, kClose, kExit, kAbort };

  void request_stop(StopRequest request);
  void watch(std::vector<pollfd>& entries);
  std::optional<Duration> step(std::span<const pollfd> entries);
  void run_membership();

  RuntimeSettings settings_;
  std::shared_ptr<Context> context_ = Context::get();
  CommCounters counters_;
  net::Doorbell doorbell_;
  CallQueue call_queue_;
  std::deque<LaneGroup> lane_groups_;
  std::atomic<StopRequest> stop_request_ = StopRequest::kNone;
  std::optional<std::promise<bool>> started_{std::in_place};  // until it is set
  std::future<bool> has_started_ = started_->get_future();
  std::shared_future<void> has_stopped_;

  // For the control thread.
  AwakeTime awake_;
  SocketControlIo io_{settings_, lane_groups_};
  Membership membership_;
};

}  // namespace allsum::client
