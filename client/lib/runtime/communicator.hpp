#pragma once

#include <atomic>
#include <future>
#include <memory>
#include <thread>
#include <vector>

#include "client/lib/core/call_queue.hpp"
#include "client/lib/core/counters.hpp"
#include "client/lib/runtime/doorbell.hpp"
#include "client/lib/runtime/io_thread.hpp"
#include "client/lib/runtime/runtime_settings.hpp"

namespace allsum::client {

// What stands behind an allsum_comm: the CallQueue, the I/O threads, and a control thread that runs
// Membership. That thread sends the heartbeats and handles a failover whatever the user's threads are doing.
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
  // Joins the threads, which must be gone before OpenSSL's own exit hook runs.
  void finish_exit();

  const CoreSettings& settings() const { return settings_; }
  CallQueue& call_queue() { return call_queue_; }
  const CallQueue& call_queue() const { return call_queue_; }
  const CommCounters& counters() const { return counters_; }

 private:
  enum class StopRequest { kNone, kClose, kExit, kAbort };

  void request_stop(StopRequest request);
  void run();

  RuntimeSettings settings_;
  CommCounters counters_;
  Doorbell doorbell_;
  CallQueue call_queue_;
  std::vector<std::unique_ptr<IoThread>> io_threads_;
  std::atomic<StopRequest> stop_request_ = StopRequest::kNone;
  std::promise<bool> started_;
  std::future<bool> has_started_ = started_.get_future();
  std::promise<void> stopped_;
  std::shared_future<void> has_stopped_ = stopped_.get_future();
  std::thread control_thread_;
};

}  // namespace allsum::client
