// What the reducers' reports add up to.
#pragma once

#include <span>
#include <string>

#include "client/lib/core/reducer_peer.hpp"
#include "client/lib/core/settings.hpp"
#include "proto/chunk.hpp"

namespace allsum::client {

using RankList = proto::Ranks proto::Report::*;

// Whether the reducer hears the rank, or at least its host.
bool shows_alive(const proto::Report& report, uint16_t rank);

// The ranks on `list` of any report whose heartbeats reach no reducer.
proto::Ranks unheard_ranks(std::span<const ReducerPeer> peers, RankList list);
// Those of them that no report shows alive.
proto::Ranks ranks_shown_alive_nowhere(std::span<const ReducerPeer> peers, RankList list);
// The ranks whose data gets through to none of the reducers that are connected.
proto::Ranks ranks_stalled_everywhere(std::span<const ReducerPeer> peers);
// Those, or the ranks that several reducers name, since a small call reaches only one at a time.
proto::Ranks ranks_to_blame_for_stalls(std::span<const ReducerPeer> peers);

// "rank 2, whose process seems to be stopped"
std::string describe_silence(const CoreSettings& settings, std::span<const ReducerPeer> peers,
                             const proto::Ranks& ranks);
std::string describe_stall(const CoreSettings& settings, const proto::Ranks& ranks);
std::string describe_stall_at(const CoreSettings& settings, const ReducerPeer& peer);
// A clause on a reducer that this rank cannot ask, since a silent rank may only be beyond a partition.
std::string describe_unasked_reducer(const CoreSettings& settings, std::span<const ReducerPeer> peers);

proto::Failure explain_refusals(const CoreSettings& settings, std::span<const ReducerPeer> peers);
proto::Failure explain_late_start(const CoreSettings& settings, std::span<const ReducerPeer> peers,
                                  Duration waited);
proto::Failure explain_call_timeout(const CoreSettings& settings, std::span<const ReducerPeer> peers,
                                    const proto::Call& call);

}  // namespace allsum::client
