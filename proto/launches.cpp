#include "proto/launches.hpp"

#include <algorithm>
#include <map>
#include <set>

namespace allsum::proto {
namespace {

// How long after a host's fold its NaN may reach a reducer, or how far their clocks may differ.
constexpr uint64_t kSameCallUs = 5'000'000;
// Events of several groups within this time are taken to be one NaN, on its way through a step.
constexpr uint64_t kSameStepUs = 1'000'000;

// A rail's rank sends what its host has folded, and the ranks there know whose input it was.
std::vector<int> senders(Groups groups, const JobSnapshot& group, const NonFiniteEvent& event,
                         uint64_t Observations::* stamp) {
  std::map<uint64_t, std::map<uint64_t, std::set<int>>> on_hosts;  // by host, then by time
  for (const JobSnapshot* each : groups) {
    for (const RankState& rank : each->ranks) {
      const uint64_t at = rank.observations.*stamp;
      if (at != 0 && std::max(at, event.at_us) - std::min(at, event.at_us) < kSameCallUs)
        on_hosts[rank.host][at].insert(rank.global_rank);
    }
  }
  std::set<int> ranks;
  for (const uint16_t rank : event.ranks) {
    if (rank >= group.ranks.size()) continue;
    const auto host = on_hosts.find(group.ranks[rank].host);
    ranks.merge(host == on_hosts.end() ? std::set{group.ranks[rank].global_rank}
                                       : std::set(host->second.begin()->second));
  }
  return {ranks.lower_bound(0), ranks.end()};
}

std::optional<Origin> earliest_since(uint64_t since, Groups groups, NonFiniteEvent JobState::* kind,
                                     uint64_t Observations::* stamp) {
  std::optional<Origin> origin;
  for (const JobSnapshot* group : groups) {
    const NonFiniteEvent& event = group->state.*kind;
    if (event.call != 0 && event.at_us >= since && (!origin || event.at_us < origin->event.at_us))
      origin = {group, event};
  }
  if (origin) origin->ranks = senders(groups, *origin->group, origin->event, stamp);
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
  return earliest_since(0, groups, &JobState::first_non_finite, &Observations::first_non_finite_us);
}

std::optional<Origin> latest_origin(Groups groups) {
  uint64_t newest = 0;
  for (const JobSnapshot* group : groups) newest = std::max(newest, group->state.latest_non_finite.at_us);
  return earliest_since(newest - std::min(newest, kSameStepUs), groups, &JobState::latest_non_finite,
                        &Observations::latest_non_finite_us);
}

}  // namespace allsum::proto
