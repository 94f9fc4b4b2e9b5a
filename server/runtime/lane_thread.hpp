#pragma once

#include <future>
#include <map>
#include <memory>
#include <optional>
#include <vector>

#include "common/net/stream.hpp"
#include "common/net/thread_times.hpp"
#include "server/core/lane.hpp"
#include "server/core/lane_stats.hpp"
#include "server/runtime/event_loop.hpp"

namespace allsum::server {

// A thread that serves lanes, with a fiber for each connection. A chunk is received, summed and sent here
// without a lock. The public functions are for the control thread; they take effect in order.
class LaneThread {
 public:
  ~LaneThread() { loop_.stop(); }

  // A session has at most one lane on each thread.
  void open(uint64_t session, const LaneShape& shape, const std::shared_ptr<JobStats>& stats);
  void attach(uint64_t session, size_t rank, net::Stream stream);
  void retire(uint64_t session);
  // Brings each job's JobStats up to date, and gives the chunks that the lanes are waiting on.
  std::future<std::vector<OpenChunk>> query_open_chunks();

  const TrafficCounters& traffic() const { return traffic_; }
  const net::ThreadTimes& times() const { return times_; }

 private:
  struct ServedLane {
    std::optional<LaneStats> stats;
    std::optional<ReducerLane> lane;  // empty once retired
    std::vector<Waiter*> fibers;
    std::vector<bool> attached;

    void wake_all();
  };

  void serve(ServedLane& served, size_t rank, net::Stream& stream);

  TrafficCounters traffic_;
  net::ThreadTimes times_;
  std::map<uint64_t, std::shared_ptr<ServedLane>> lanes_;
  EventLoop loop_{"allsum-lane"};
};

// Discards input until the peer closes, for a bounded time. Closing first could reset the connection and lose
// our last message, or make a worker think that this reducer has died.
void linger(const net::Fd& socket, Waiter& waiter);

}  // namespace allsum::server
