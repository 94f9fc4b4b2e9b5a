#pragma once

#include <map>
#include <optional>
#include <span>
#include <string>

#include "client/lib/core/reducer_peer.hpp"
#include "client/lib/core/settings.hpp"

namespace allsum::client {

// Decides from the reducers' reports whether the other ranks are late or lost. One reducer's word may be only
// a bad link, so a rank counts as missing only when none hears it. Then:
//
//   its host acknowledges packets    its process is stopped, and is waited for like any late rank
//   its host closed a connection     its process has ended, unless it is back within a second
//   nothing comes from its host      it is lost after the host silence limit
//
// It belongs to the FailureDetector.
class Liveness {
 public:
  Liveness(const CoreSettings& settings, std::span<const ReducerPeer> peers)
      : settings_(settings), peers_(peers) {}

  // Before `report` takes the place of the link's last one.
  void on_report(const ReducerPeer& peer, const proto::Report& report, Time now);
  // Why some rank counts as lost, if one does. Before `all_have_met`, an absent rank has only not started
  // yet.
  std::optional<proto::Failure> check(bool all_have_met, Time last_read_at, Time now);

  // Both as of the last check.
  bool has_silent_rank() const { return !silent_.empty(); }
  bool has_missing_rank() const { return has_silent_rank() || suspicion_; }
  // Once for each rank that falls silent.
  std::optional<std::string> take_warning();

 private:
  struct Suspicion {
    proto::Ranks ranks;
    std::string cause;
    Duration grace;  // how long it must last to be believed
  };

  std::optional<Suspicion> suspect(bool all_have_met) const;

  const CoreSettings& settings_;
  std::span<const ReducerPeer> peers_;
  std::map<uint16_t, Time> closed_at_;  // by rank, until it is clear that its process lives on
  std::optional<Suspicion> suspicion_;
  Time suspected_since_{};
  std::map<uint16_t, Time> missing_since_;  // for each rank of the suspicion
  proto::Ranks silent_;
  proto::Ranks warned_silent_;  // those of `silent_` that a warning has named
};

}  // namespace allsum::client
