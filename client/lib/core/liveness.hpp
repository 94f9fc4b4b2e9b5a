#pragma once

#include <map>
#include <optional>
#include <string>

#include "client/lib/core/diagnosis.hpp"

namespace allsum::client {

// Decides from the reducers' reports whether another rank is late or lost. One reducer may merely have a bad
// path to it, so a rank counts as missing only when no reducer hears it. Then:
//
//   its host acknowledges packets    its process is stopped, and is waited for like any late rank
//   its host closed a connection     its process has ended, unless it is back within a second
//   nothing comes from its host      it is lost after the host silence limit
//
// It belongs to the FailureDetector.
class Liveness {
 public:
  explicit Liveness(const Diagnosis& diagnosis) : settings_(diagnosis.settings), diagnosis_(diagnosis) {}

  // To be called before `report` replaces `peer.report`.
  void on_report(const ReducerPeer& peer, const proto::Report& report, Time now);
  void on_departed(const proto::Ranks& ranks);
  // Why some rank counts as lost, if one does. Before `all_have_met`, an absent rank is only late.
  std::optional<proto::Failure> check(bool all_have_met, Time last_read_at, Time now);

  // These three as of the last check.
  const proto::Ranks& silent_ranks() const { return silent_; }
  bool has_silent_rank() const { return !silent_.empty(); }
  bool has_missing_rank() const { return has_silent_rank() || suspicion_; }
  // Once for each rank that falls silent.
  std::optional<std::string> take_warning();

 private:
  enum class Evidence { kConnectionsClosed, kHostUnreachable, kNeverCameBack };
  struct Suspicion {
    proto::Ranks ranks;
    Evidence evidence;
    Duration grace;  // how long it must last before the ranks count as lost
  };

  std::optional<Suspicion> suspect(bool all_have_met) const;
  std::string describe(Evidence evidence) const;

  const CoreSettings& settings_;
  Diagnosis diagnosis_;
  std::map<uint16_t, Time> closed_at_;  // when each rank was reported closed, until it proves to be alive
  std::optional<Suspicion> suspicion_;
  Time suspected_since_{};
  std::map<uint16_t, Time> missing_since_;  // for each rank of the suspicion
  proto::Ranks silent_;
  proto::Ranks warned_silent_;  // those of `silent_` that a warning has named
};

}  // namespace allsum::client
