#pragma once

#include <optional>
#include <span>

#include "client/lib/core/call_queue.hpp"
#include "client/lib/core/liveness.hpp"
#include "client/lib/core/reducer_peer.hpp"

namespace allsum::client {

// Bounds every wait: it watches a communicator's progress and says when to stop hoping. It belongs to
// Membership.
class FailureDetector {
 public:
  struct LocalState {
    CallQueue::Progress progress;
    uint64_t reads;
    bool started;
    bool running;
    bool has_job_incarnation = false;  // all ranks have met, even if this one has not opened its lanes yet
    uint64_t opening_steps = 0;        // that the lanes of this view have made
  };

  FailureDetector(const CoreSettings& settings, std::span<const ReducerPeer> peers, Time now);

  // Takes note of any progress, and says why the communicator must end, if it must.
  std::optional<proto::Failure> check(const LocalState& state, Time now);
  // What it is waiting for, once that has taken unusually long.
  std::optional<std::string> take_warning(Time now);

  // Whether every rank has sent the oldest unanswered chunk and it still does not come back: the path between
  // its reducer and some rank passes heartbeats and drops data.
  bool is_stalled(Time now) const;
  // Whether a closing rank has no more reason to stay.
  bool may_leave(uint64_t first_missing, Time now) const;
  bool had_silent_rank_recently(Time now) const { return now < silent_rank_recent_until_; }
  // Of all ranks, as far as any reducer has told.
  uint64_t min_first_missing() const { return min_first_missing_; }

  void on_closing(Time now) { peer_progress_at_ = now; }
  // Before `report` takes the place of the link's last one.
  void on_report(const ReducerPeer& peer, const proto::Report& report, Time now);
  void on_leave(const proto::Leave& leave, Time now);
  void on_lanes_changed(Time now) { stalled_since_ = now; }
  bool has_peer_exited() const { return peer_exit_.has_value(); }
  bool has_peer_closed() const { return peer_exit_ && peer_exit_->is_close; }

 private:
  // Another rank has gone. Sums that were made before it went are still taken.
  struct PeerExit {
    proto::Failure failure;
    uint64_t chunks_summed;
    Time since;
    bool is_close;
  };

  void observe(const LocalState& state, Time now);
  bool are_peers_blocked(Time now) const;

  const CoreSettings& settings_;
  std::span<const ReducerPeer> peers_;
  Liveness liveness_;
  std::optional<PeerExit> peer_exit_;

  Time created_at_;
  size_t fewest_absent_;
  Time join_progress_at_;
  uint64_t most_opening_steps_ = 0;
  bool has_warned_of_start_ = false;

  LocalState previous_{};
  Time call_progress_at_;  // or when there was last nothing to wait for
  Time last_read_at_;
  Time stalled_since_;
  proto::Ranks warned_stalled_;
  Time silent_rank_recent_until_{};

  uint64_t min_first_missing_ = 0;
  Time peer_progress_at_{};
  Time peers_blocked_at_{};  // when a pause or an outage last kept that from moving
};

}  // namespace allsum::client
