#pragma once

#include <atomic>
#include <map>
#include <mutex>
#include <optional>
#include <vector>

#include "client/lib/core/lane.hpp"
#include "client/lib/runtime/io_thread.hpp"
#include "client/lib/runtime/runtime_settings.hpp"
#include "common/net/stream.hpp"
#include "common/net/zero_copy.hpp"

namespace allsum::client {

// Those lanes of one communicator that one I/O thread serves, on real sockets. The thread knows of it for as
// long as it has lanes.
class LaneGroup {
 public:
  struct LaneFailure {
    size_t reducer;
    proto::Failure why;
  };

  LaneGroup(size_t index, IoThread& thread, const RuntimeSettings& settings, CallQueue& call_queue,
            CommCounters& counters)
      : index_(index), thread_(thread), settings_(settings), call_queue_(call_queue), counters_(counters) {}

  // From any thread: the CallQueue has tasks for this group.
  void wake() {
    has_tasks_ = true;
    thread_.wake();
  }

  // ---- For the control thread, which is woken for a failure. See ControlIo. ----

  void add_lane(proto::LaneId id, net::Stream stream);
  void reset_lanes(const std::vector<bool>& closing);
  bool are_buffers_free() { return recall_.is_done(); }
  std::optional<LaneFailure> take_failure();

  // For the I/O thread: one round of reads and writes. True if there may be more that no event will announce.
  bool move_bytes();

 private:
  struct OpenLane {
    OpenLane(LaneGroup& group, size_t reducer, net::Stream connection)
        : lane(group.settings_, group.call_queue_, group.counters_, reducer),
          stream(std::move(connection)),
          zero_copy(stream.socket(), group.settings_.socket_tuning.zero_copy_bytes) {}

    bool can_read() const { return (events & ~EPOLLOUT) != 0 && !stream.failed(); }
    bool can_write() const { return (events & EPOLLOUT) != 0 && !stream.failed() && lane.has_outgoing(); }

    WorkerLane lane;
    net::Stream stream;
    net::ZeroCopy zero_copy;
    uint32_t events = EPOLLIN | EPOLLOUT;  // epoll's, until the socket proves not to be ready
  };

  void read(OpenLane& open);
  void write(OpenLane& open, Time now);
  void exchange();
  void report(size_t reducer, proto::Failure why);

  size_t index_;
  IoThread& thread_;
  const RuntimeSettings& settings_;
  CallQueue& call_queue_;
  CommCounters& counters_;

  // The control thread changes these two, but only through IoThread::run_task.
  std::map<proto::LaneId, OpenLane> lanes_;
  net::PageRecall recall_;  // of closed lanes
  std::vector<Answer> answers_;
  std::vector<ChunkTask> tasks_;
  std::atomic<bool> has_tasks_ = false;
  bool is_broken_ = false;

  std::mutex failure_mutex_;
  std::optional<LaneFailure> failure_;
};

}  // namespace allsum::client
