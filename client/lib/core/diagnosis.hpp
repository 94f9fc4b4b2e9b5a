#pragma once

#include <string>

#include "client/lib/core/reducer_peer.hpp"
#include "client/lib/core/settings.hpp"
#include "proto/chunk.hpp"

namespace allsum::client {

// Whether the reducer hears the rank, or at least its host.
bool shows_alive(const proto::Report& report, uint16_t rank);

// The failure that other ranks should have when this one gives up.
proto::Failure as_seen_by_others(const proto::Failure& why, const CoreSettings& settings);
// The same when it has closed, with kOk for a status.
proto::Failure closed_after(uint64_t calls, const CoreSettings& settings);
// "rank 2, whose process seems to be stopped"
std::string describe_stopped(const proto::Ranks& ranks, const CoreSettings& settings);
// The warning for ranks that have fallen silent, as `who` describes them.
std::string describe_wait_for(const std::string& who, const CoreSettings& settings);
// How the message starts when a call times out.
std::string describe_timeout(const proto::Call& call, const CoreSettings& settings);

// Combines the reducers' latest reports into sets of ranks, and into messages for the user. It has no state.
struct Diagnosis {
  using RankList = proto::Ranks proto::Report::*;

  // Whether only reducers on this host answer, of several. They then miss all other hosts, which proves
  // nothing.
  bool is_cut_off() const;
  // The ranks on `list` of any report.
  proto::Ranks reported(RankList list) const;
  // Those of them whose heartbeats reach no reducer.
  proto::Ranks unheard_ranks(RankList list) const;
  // Those of these whose host does not answer any reducer either.
  proto::Ranks ranks_shown_alive_nowhere(RankList list) const;
  // The ranks whose data gets through to none of the reducers that are connected.
  proto::Ranks ranks_stalled_everywhere() const;
  // Those, or the ranks that several reducers report as stalled: a small call reaches only one at a time.
  proto::Ranks ranks_to_blame_for_stalls() const;

  // Says of each whether it is stopped or cut off.
  std::string describe_silence(const proto::Ranks& ranks) const;
  std::string describe_stall(const proto::Ranks& ranks) const;
  std::string describe_stall_at(const ReducerPeer& peer) const;
  // A clause on a reducer that this rank cannot ask, since a silent rank may only be beyond a partition.
  std::string describe_unasked_reducer() const;

  proto::Failure explain_refusals() const;
  proto::Failure explain_late_start(Duration waited) const;
  proto::Failure explain_call_timeout(const proto::Call& call) const;

  const CoreSettings& settings;
  const ReducerPeers& peers;
};

}  // namespace allsum::client
