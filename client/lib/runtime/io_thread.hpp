#pragma once

#include <atomic>
#include <deque>
#include <functional>
#include <mutex>
#include <optional>
#include <thread>
#include <vector>

#include "client/lib/core/lane.hpp"
#include "client/lib/runtime/doorbell.hpp"
#include "client/lib/runtime/runtime_settings.hpp"
#include "common/base/thread_checker.hpp"
#include "common/net/stream.hpp"
#include "common/net/zero_copy.hpp"

namespace allsum::client {

// Moves the bytes of its share of a communicator's lanes. No other kind of thread touches users' buffers.
class IoThread {
 public:
  struct LaneFailure {
    size_t reducer;
    proto::Failure why;
  };

  // `on_failure` is called on this thread when take_failure() has something.
  IoThread(size_t index, const RuntimeSettings& settings, CallQueue& call_queue, CommCounters& counters,
           std::function<void()> on_failure);
  ~IoThread();

  void wake() const { doorbell_.ring(); }

  // For the control thread. Lanes are added in the order of their numbers.
  void add_lane(size_t reducer, net::Stream stream);
  void close_lanes();
  // Waits for the kernel to release the pages of closed lanes' zero-copy sends.
  void await_zero_copy(Time deadline);
  std::optional<LaneFailure> take_failure();

 private:
  struct OpenLane {
    OpenLane(IoThread& thread, size_t reducer, net::Stream connection)
        : lane(thread.settings_, thread.call_queue_, thread.counters_, reducer),
          stream(std::move(connection)),
          zero_copy(stream.socket(), thread.settings_.socket_tuning.zero_copy_bytes) {}

    WorkerLane lane;
    net::Stream stream;
    net::ZeroCopy zero_copy;
    bool can_read = false;
    bool can_write = true;
    bool ending = false;
  };

  void run();
  // True if a socket may still hold bytes that no event will announce.
  bool move_bytes();
  void read(OpenLane& connection);
  void write(OpenLane& connection);
  void close_lanes_locked();
  void report(size_t reducer, proto::Failure why);

  size_t index_;
  const RuntimeSettings& settings_;
  CallQueue& call_queue_;
  CommCounters& counters_;
  std::function<void()> on_failure_;
  Doorbell doorbell_;
  net::Fd epoll_;
  ThreadChecker control_thread_;

  std::mutex lanes_mutex_;  // held for each round of I/O, and never while waiting
  std::deque<OpenLane> lanes_;
  net::PageRecall recall_;  // of closed lanes
  std::vector<uint64_t> answered_;
  std::vector<ChunkTask> tasks_;

  std::mutex failure_mutex_;
  std::optional<LaneFailure> failure_;

  std::atomic<bool> stopping_ = false;
  std::thread thread_;
};

}  // namespace allsum::client
