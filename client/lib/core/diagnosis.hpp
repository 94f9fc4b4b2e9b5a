// What the reducers' reports add up to.
#pragma once

#include <span>
#include <string>

#include "client/lib/core/link.hpp"
#include "client/lib/core/settings.hpp"
#include "proto/chunk.hpp"

namespace allsum::client {

using RankList = proto::Ranks proto::Report::*;

// Whether the reducer hears the rank, or at least its host.
bool shows_alive(const proto::Report& report, uint16_t rank);

// The ranks on `list` of any report whose heartbeats reach no reducer.
proto::Ranks unheard_ranks(std::span<const Link> links, RankList list);
// Those of them that no report shows alive.
proto::Ranks ranks_with_no_sign_of_life(std::span<const Link> links, RankList list);
// The ranks whose data gets through to none of the reducers that are connected.
proto::Ranks ranks_stalled_everywhere(std::span<const Link> links);
// Those, or the ranks that several reducers name, since a small call reaches only one at a time.
proto::Ranks ranks_to_blame_for_stalls(std::span<const Link> links);

// "rank 2, whose process seems to be stopped"
std::string describe_silence(const Settings& settings, std::span<const Link> links,
                             const proto::Ranks& ranks);
std::string describe_stall(const proto::Ranks& ranks);
std::string describe_stall_at(const Link& link);
// A clause on a reducer that this rank cannot ask, since a silent rank may only be beyond a partition.
std::string describe_blind_spot(const Settings& settings, std::span<const Link> links);

proto::Failure explain_refusals(const Settings& settings, std::span<const Link> links);
proto::Failure explain_late_start(const Settings& settings, std::span<const Link> links, Duration waited);
proto::Failure explain_call_timeout(const Settings& settings, std::span<const Link> links,
                                    const proto::Call& call);

}  // namespace allsum::client
