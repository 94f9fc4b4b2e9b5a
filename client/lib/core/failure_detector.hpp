#pragma once

#include <optional>

#include "client/lib/core/call_queue.hpp"
#include "client/lib/core/liveness.hpp"

namespace allsum::client {

// Whether a silent rank is waited for beyond the silence limit. Two kinds are not, since the program cannot
// bound the wait for them: one for which the others wait to settle, and a joiner before the first call.
inline bool is_waited_for(uint16_t rank, bool holds_up_settling, uint64_t calls,
                          const CoreSettings& settings) {
  return !holds_up_settling && (rank < settings.first_joiner || calls > 0);
}

// Puts a time limit on every wait of a communicator: for the job to start, for a call, for a rank that may be
// lost, and for the other ranks when this one closes. It belongs to Membership.
class FailureDetector {
 public:
  struct LocalState {
    CallQueue::Progress progress;
    uint64_t reads;
    bool started;
    bool running;
    bool has_job_incarnation = false;  // all ranks have met, even if this one has not opened its lanes yet
    uint64_t opening_steps = 0;        // handshake steps that this view's lanes have made
  };

  struct Verdict {
    proto::Failure failure;
    proto::Ranks gone;  // if it is about these ranks alone, so that the others might go on
    proto::Ranks ended;
    bool leaves_nothing_to_fetch = false;  // they closed once every rank held their results
  };

  FailureDetector(const Diagnosis& diagnosis, Time now);

  // Takes note of any progress, and says why the calls must fail, if they must.
  std::optional<Verdict> check(const LocalState& state, Time now);
  // A warning that names what the communicator waits for, once that has taken unusually long.
  std::optional<std::string> take_warning(Time now);

  // Whether every rank has sent the oldest unanswered chunk and it still does not come back: the path between
  // its reducer and some rank passes heartbeats and drops data.
  bool is_stalled(Time now) const;
  // Whether a closing rank has no more reason to stay.
  bool may_leave(uint64_t first_missing, Time now) const;
  bool had_silent_rank_recently(Time now) const { return now < silent_rank_recent_until_; }
  // The lowest `first_missing` of any rank, by the reports so far.
  uint64_t min_first_missing() const { return min_first_missing_; }

  void on_closing(Time now) { peer_progress_at_ = now; }
  // To be called before `report` replaces `peer.report`.
  void on_report(const ReducerPeer& peer, const proto::Report& report, Time now);
  void on_leave(const proto::Leave& leave, Time now);
  void on_lanes_changed(Time now) { stalled_since_ = now; }
  void on_departed(const proto::Ranks& ranks);
  bool has_peer_exited() const { return peer_exit_.has_value(); }

 private:
  // Another rank has left. Calls whose results it already held may still finish here.
  struct PeerExit {
    Verdict verdict;
    uint64_t chunks_summed;
    Time since;
  };

  std::optional<Verdict> check_ranks(const LocalState& state, const std::optional<proto::Failure>& loss,
                                     Time now) const;
  std::optional<Verdict> check_silent_ranks(const CallQueue::Progress& progress) const;
  void observe(const LocalState& state, Time now);
  bool are_peers_blocked(Time now) const;

  const CoreSettings& settings_;
  Diagnosis diagnosis_;
  Liveness liveness_;
  std::optional<PeerExit> peer_exit_;
  bool has_departures_ = false;
  LocalState previous_{};  // at the last check

  // The timeout on joining.
  Time created_at_;
  Time join_progress_at_ = created_at_;  // when one of the next two last improved
  size_t fewest_absent_ = settings_.world_size;
  uint64_t most_opening_steps_ = 0;
  bool has_warned_of_start_ = false;

  // The timeout on calls, and stalled paths.
  Time call_progress_at_ = created_at_;  // when `first_missing` last moved, or no call was waiting
  Time last_read_at_ = created_at_;      // when any lane last brought bytes
  Time stalled_since_ = created_at_;     // when `first_unanswered` last moved, or had a reason not to
  proto::Ranks warned_stalled_;
  Time silent_rank_recent_until_{};

  // How long a closing rank stays.
  uint64_t min_first_missing_ = 0;
  Time peer_progress_at_{};  // when that last moved
  Time peers_blocked_at_{};  // when a pause or an outage last kept it from moving
};

}  // namespace allsum::client
