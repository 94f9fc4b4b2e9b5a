#pragma once

#include <optional>
#include <string>
#include <vector>

#include "client/lib/core/call_queue.hpp"
#include "client/lib/core/control_io.hpp"
#include "client/lib/core/counters.hpp"
#include "client/lib/core/failure_detector.hpp"
#include "client/lib/core/pool_connections.hpp"
#include "client/lib/core/pool_directory.hpp"
#include "client/lib/core/roster.hpp"
#include "client/lib/core/settlement.hpp"
#include "client/lib/core/tuning.hpp"
#include "common/base/thread_checker.hpp"

namespace allsum::client {

// A rank's part in agreeing which reducers to use, from joining to leaving. Starting works like recovering:
//
//   gathering --(Start from every reducer in use)--> opening --(lanes ready)--> running
//       ^------------------------------(the view grows)---------------------------'
//
// The view is empty at first. Any rank fills it with the reducers that all ranks have joined, and later ones
// put themselves in. A lane is ready once it is open, and has drained what it carried for the view before.
//
// A lost rank changes the view like a lost reducer, and Settlement has the rules for that. The job then
// carries only the library's own sums, until it is closed.
//
// It does no I/O and belongs to the control thread.
class Membership {
 public:
  Membership(const CoreSettings& settings, CallQueue& call_queue, CommCounters& counters, ControlIo& io,
             Time now);

  // Before each batch of events.
  void set_time(Time now) { now_ = now; }
  // After each batch, at least every 100 ms, and when the CallQueue wakes the control thread.
  void tick();

  // See PoolDirectory.
  void on_addresses(size_t source, const std::vector<std::string>& addresses, const std::string& error = {});
  // A dial or a lane has come a step further, so the time allowed for it starts afresh.
  void on_dial_step(size_t reducer) { peers_[reducer].last_heard = now_; }
  void on_lane_step();
  void on_connected(size_t reducer, proto::ReducerId id, bool colocated = false);
  void on_message(size_t reducer, const proto::Message& message);
  // kPoolLost means a network error. Any other status is a rejection, which may end a job before it starts.
  void on_disconnected(size_t reducer, const proto::Failure& why);
  void on_lane_open(size_t reducer, Duration round_trip);
  void on_lane_lost(size_t reducer, const proto::Failure& why);

  void set_pool_share(double share) { tuning_.set_pool_share(share, path_, now_); }

  // Call it once every call has finished. The communicator ends when no other rank can need a replay.
  void close();
  // Ends the communicator for a cause that lies with this rank.
  void give_up(const proto::Failure& why);
  // Ends it with a failure that is as true for the other ranks.
  void fail(const proto::Failure& why) { end(why, why); }

  // For the UsageMeter.
  void tell_reducers(const proto::Observations& observations);
  const ReducerPeers& peers() const { return peers_; }
  const CallQueue::Path& path() const { return path_; }
  size_t hosts() const { return hosts_; }

  // For any thread.
  Roster& roster() { return roster_; }

  bool has_started() const { return started_; }
  // Once it has started.
  bool shares_hosts() const { return shares_hosts_; }
  bool is_running() const { return phase_ == Phase::kRunning; }
  bool is_ending() const { return phase_ >= Phase::kEnding; }
  bool has_ended() const { return phase_ == Phase::kEnded; }

 private:
  enum class Phase { kGathering, kOpening, kRunning, kEnding, kEnded };
  using Disposal = PoolConnections::Disposal;

  // Whether events still matter. Every entry point asks, so this asserts the thread for all the members.
  bool is_active() const;
  void check_reducer(size_t reducer);
  bool uses(size_t reducer) const { return view_.uses(peers_[reducer].id); }
  void admit_first_reducers();
  bool has_admitted() const { return view_.resize.count > 0; }
  bool is_legal(const proto::View::Resize& resize) const;
  bool is_legal(const proto::Invitation& invitation) const;
  void check_opening(size_t reducer);
  void on_stall(size_t reducer);
  void on_dropped_data(size_t reducer, const std::string& why);
  void on_rejection(size_t reducer, const proto::Failure& why, Disposal disposal);
  void disconnect(size_t reducer, const std::string& why, Disposal disposal);
  void take_out(size_t reducer, const std::string& why);
  void on_new_view(size_t reducer, const proto::NewView& message);
  void adopt(proto::View view);
  void reset_lanes(const std::vector<bool>& closing);
  void on_toggled(size_t reducer);
  void on_out_of_use(size_t reducer);
  LogLevel level_for(const ReducerPeer& peer) const;
  void log_out_of_use(size_t reducer, LogLevel level);
  void send_view_ack(size_t reducer);
  void send_view_acks();
  void send_heartbeat(size_t reducer);
  void send_heartbeats();

  void on_start(size_t reducer, const proto::Start& start);
  void on_report(size_t reducer, proto::Report report);
  void open_lanes_if_ready();
  void open_lanes(size_t reducer);
  void resume_if_ready();
  void on_first_start();

  // How ranks leave, this one included: in membership_leaving.cpp.
  CallQueue::Progress check_for_failure();
  void depart(const FailureDetector::Verdict& verdict, const CallQueue::Progress& progress);
  void leave(const std::optional<FailureDetector::Verdict>& verdict);
  void fail_calls(const proto::Failure& why);
  bool can_settle() const { return settings_.settles && started_; }
  void on_leave(const proto::Leave& leave);
  bool accept_departures(proto::View& view);
  void serve_roster();
  void end(const proto::Failure& why, const proto::Failure& for_others);
  void fail_calls_if_ready();

  const CoreSettings& settings_;
  CallQueue& call_queue_;
  CommCounters& counters_;
  ControlIo& io_;
  Time now_;
  proto::View view_;
  PoolDirectory directory_{settings_, counters_, io_, view_, now_};
  ReducerPeers& peers_ = directory_.peers();
  PoolConnections connections_{settings_, peers_, io_, now_};
  Diagnosis diagnosis_{settings_, peers_};
  FailureDetector failure_detector_{diagnosis_, now_};
  Tuning tuning_{settings_, call_queue_, peers_, io_};
  Settlement settlement_{diagnosis_, view_};
  Roster roster_{call_queue_, settings_.invited};
  ThreadChecker control_thread_;

  Phase phase_ = Phase::kGathering;
  bool started_ = false;
  bool shares_hosts_ = false;
  size_t hosts_ = 1;
  bool closing_ = false;
  uint64_t job_incarnation_ = 0;
  std::optional<Time> all_joined_at_;
  Time opening_progress_at_{};
  uint64_t opening_steps_ = 0;
  uint64_t first_chunk_ = 0;  // these two as in the Start
  uint64_t cut_ = 0;
  CallQueue::Path path_;
  uint64_t reads_ = 0;
  proto::Failure ending_;
  std::optional<proto::Failure> failure_;  // for the calls, once their buffers are free
  Time failing_since_{};

  Time heartbeat_due_{};
  uint64_t closing_at_ = 0;  // the `first_missing` that a closing rank waits for this one to reach
  uint64_t reported_first_missing_ = 0;
};

}  // namespace allsum::client
