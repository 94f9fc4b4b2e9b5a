#pragma once

#include <optional>

#include "client/lib/core/diagnosis.hpp"

namespace allsum::client {

// Takes `ranks` off the report's lists of those that are missing, since nobody waits for them any more.
void leave_out(const proto::Ranks& ranks, proto::Report& report);
// The failure of a rank that finds itself among the departed.
proto::Failure given_up(const CoreSettings& settings);
// That of the others when the program has excluded `ranks`.
proto::Failure excluded(const proto::Ranks& ranks, const CoreSettings& settings);
// Why a rank cannot go on in `view`, if it cannot.
std::optional<proto::Failure> objection_to(const proto::View& view, const CoreSettings& settings);

// A rank's rules for views in which ranks have departed: why they did, whether this side may go on, and
// whether the others need to hear of it.
//
// A rank is quiet when its calls have failed and it wants nothing more of the job. It then follows departures
// without acknowledging them, so that ranks which end one by one do not each start a view. It speaks up when
// another rank does. It belongs to Membership.
class Settlement {
 public:
  Settlement(const Diagnosis& diagnosis, const proto::View& view)
      : settings_(diagnosis.settings), diagnosis_(diagnosis), view_(view) {}

  // Only the first cause is kept.
  void note_cause(const proto::Cause& cause, const proto::Ranks& departed);
  const proto::Cause& cause() const { return cause_; }
  // What the calls fail with.
  proto::Failure failure() const;
  // The same for a rank that has to leave the job for `why`.
  proto::Failure failure_after(const proto::Failure& why) const;

  bool is_legal(const proto::View& view) const;
  // Adds the departed ranks that reducers know to have ended, if there is no quorum without that.
  void count_ended(proto::View& view) const;
  // Why it stops waiting to settle, if it does: a job's pool often ends with the rank that was lost.
  std::optional<proto::Failure> check_pool(Time now);

  bool is_quiet() const { return is_quiet_; }
  void fall_quiet() { is_quiet_ = true; }
  // Says whether it was quiet.
  bool speak_up() { return std::exchange(is_quiet_, false); }

 private:
  const CoreSettings& settings_;
  Diagnosis diagnosis_;
  const proto::View& view_;
  proto::Cause cause_;
  bool is_quiet_ = false;
  std::optional<Time> pool_heard_at_;
};

}  // namespace allsum::client
