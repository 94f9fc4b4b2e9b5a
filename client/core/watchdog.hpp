#pragma once

#include <optional>
#include <span>

#include "client/core/ledger.hpp"
#include "client/core/link.hpp"

namespace allsum::client {

// Bounds every wait: it watches a communicator's progress and says when to stop hoping. It belongs to
// Membership.
class Watchdog {
 public:
  struct Situation {
    Ledger::Progress progress;
    uint64_t reads;
    bool started;
    bool running;
    bool has_cohort = false;  // all ranks have met, even if this one has not opened its lanes yet
  };

  Watchdog(const Settings& settings, std::span<const Link> links, proto::Time now);

  // Takes note of any progress, and says why the communicator must end, if it must.
  std::optional<proto::Failure> check(const Situation& situation, proto::Time now);
  // Once, if the job is slow to start.
  std::optional<std::string> take_warning(proto::Time now);

  // Whether every rank has sent the oldest unanswered chunk and it still does not come back: the path to its
  // reducer passes heartbeats and drops data.
  bool is_stalled(proto::Time now) const;
  // Whether a closing rank has no more reason to stay.
  bool may_leave(uint64_t done, proto::Time now) const;

  void on_closing(proto::Time now) { others_moved_at_ = now; }
  void on_report(const proto::Report& report, proto::Time now);
  void on_leave(const proto::Leave& leave, proto::Time now);
  bool is_doomed() const { return doom_.has_value(); }
  bool another_has_closed() const { return doom_ && doom_->is_close; }

  void on_lanes_open(proto::Time now);
  void on_lanes_closed(const Ledger::Progress& progress, proto::Time now);
  // The connection to a reducer ended as it does when the process crashes.
  void on_reducer_died(proto::Time now);

 private:
  // Another rank has gone. Sums that were made before it went are still taken.
  struct Doom {
    proto::Failure failure;
    uint64_t chunks_summed;
    proto::Time since;
    bool is_close;
  };

  void observe(const Situation& situation, proto::Time now);
  std::optional<proto::Failure> check_other_ranks(const Situation& situation, proto::Time now);
  std::optional<proto::Failure> check_absent_ranks(proto::Time now);

  const Settings& settings_;
  std::span<const Link> links_;
  proto::Time created_at_;
  bool has_warned_ = false;

  Situation last_{};
  proto::Time done_moved_at_;  // or when there was last nothing to wait for
  proto::Time read_at_;
  proto::Time stalled_since_;
  proto::Time exposed_at_;  // when the oldest unanswered chunk became that, in this view

  size_t suspects_ = 0;
  uint64_t least_done_ = 0;
  proto::Time others_moved_at_{};
  std::optional<proto::Time> suspected_since_;
  proto::Duration grace_{};  // of the latest suspicion
  size_t absent_ = 0;
  proto::Time absent_changed_at_{};
  std::optional<Doom> doom_;

  // Replay would carry a chunk that crashes reducers through a whole shared pool.
  std::optional<proto::Time> poison_suspected_at_;
  uint64_t exposed_end_ = 0;  // of the chunks in flight when the lanes last closed
  uint64_t poison_end_ = 0;   // of those that were in flight at every strike
  int poison_strikes_ = 0;
};

}  // namespace allsum::client
