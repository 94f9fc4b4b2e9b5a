#include "proto/launches.hpp"

#include <algorithm>
#include <map>
#include <set>

#include "proto/current_jobs.hpp"

namespace allsum::proto {
namespace {

// How long after a host's fold its NaN may reach a reducer, or how far their clocks may differ.
constexpr uint64_t kSameCallUs = 5'000'000;
// Events of several groups within this time are taken to be one NaN, on its way through a step.
constexpr uint64_t kSameStepUs = 1'000'000;

// A rail's rank sends what its host has folded, and the ranks there know whose input it was.
void trace_to_senders(Groups groups, NonFiniteEvent Observations::* kind, Origin& origin) {
  struct Fold {
    uint64_t call = 0;
    std::set<int> ranks;
  };
  std::map<uint64_t, std::map<uint64_t, Fold>> on_hosts;  // by host, then by time
  const uint64_t summed_at = origin.event.at_us;
  for (const JobSnapshot* each : groups) {
    for (const RankState& rank : each->ranks) {
      const NonFiniteEvent& own = rank.observations.*kind;
      if (own.call == 0 || std::max(own.at_us, summed_at) - std::min(own.at_us, summed_at) > kSameCallUs)
        continue;
      Fold& fold = on_hosts[rank.host][own.at_us];
      fold.call = own.call;
      fold.ranks.insert(rank.global_rank);
    }
  }
  std::set<int> ranks;
  const JobSnapshot& group = *origin.group;
  for (const uint16_t rank : origin.event.ranks) {
    if (rank >= group.ranks.size()) continue;
    const auto host = on_hosts.find(group.ranks[rank].host);
    if (host == on_hosts.end()) {
      ranks.insert(group.ranks[rank].global_rank);
      continue;
    }
    const Fold& first = host->second.begin()->second;
    ranks.insert(first.ranks.begin(), first.ranks.end());
    // A rail counts pieces, and users count calls.
    if (is_rail(group.state))
      std::tie(origin.event.call, origin.group_name) = std::pair(first.call, name_without_rail(group.state));
  }
  origin.ranks = {ranks.lower_bound(0), ranks.end()};
}

std::optional<Origin> earliest_since(uint64_t since, Groups groups, NonFiniteEvent JobState::* kind,
                                     NonFiniteEvent Observations::* own) {
  std::optional<Origin> origin;
  for (const JobSnapshot* group : groups) {
    const NonFiniteEvent& event = group->state.*kind;
    if (event.call != 0 && event.at_us >= since && (!origin || event.at_us < origin->event.at_us))
      origin = {group, lasting_name(group->state), event};
  }
  if (origin) trace_to_senders(groups, own, *origin);
  return origin;
}

}  // namespace

std::vector<int> global_ranks(const JobSnapshot& group, const Ranks& ranks) {
  std::set<int> known;
  for (const uint16_t rank : ranks) {
    if (rank < group.ranks.size()) known.insert(group.ranks[rank].global_rank);
  }
  return {known.lower_bound(0), known.end()};
}

std::optional<Origin> first_origin(Groups groups) {
  return earliest_since(0, groups, &JobState::first_non_finite, &Observations::first_non_finite);
}

std::optional<Origin> latest_origin(Groups groups) {
  uint64_t newest = 0;
  for (const JobSnapshot* group : groups) newest = std::max(newest, group->state.latest_non_finite.at_us);
  return earliest_since(newest - std::min(newest, kSameStepUs), groups, &JobState::latest_non_finite,
                        &Observations::latest_non_finite);
}

}  // namespace allsum::proto
