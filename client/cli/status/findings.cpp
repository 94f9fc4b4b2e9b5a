#include "client/cli/status/findings.hpp"

#include <algorithm>
#include <set>

#include "proto/current_jobs.hpp"
#include "proto/launches.hpp"

namespace allsum::cli {
namespace {

using proto::JobState;
using Summaries = std::span<const GroupSummary* const>;
using Shares = std::map<int, double>;  // by global rank

// Some rank is always last, so a straggler must cost real time and stand out from the rest.
constexpr double kLeastStragglerShare = 0.1;
constexpr double kStragglerFactor = 3;

std::optional<int> standing_out(const Shares& shares) {
  if (shares.size() < 2) return std::nullopt;
  const auto [worst, most] = *std::ranges::max_element(shares, {}, &Shares::value_type::second);
  double others = -most;
  for (const auto& [rank, share] : shares) others += share;
  const double usual = others / static_cast<double>(shares.size() - 1);
  return most >= std::max(kLeastStragglerShare, kStragglerFactor * usual) ? std::optional(worst)
                                                                          : std::nullopt;
}

// The ranks that wait for a straggler in one group come late to their others. Only the straggler is late in
// all of its own, so it has the largest sum.
void find_straggler(Summaries groups, Findings& found) {
  std::vector<Shares> meetings(1);  // the waits within hosts, and then those of each group
  for (const GroupSummary* group : groups) {
    meetings.emplace_back();
    for (size_t index = 0; index < group->ranks.size(); ++index) {
      const proto::RankState& rank = group->ranks[index];
      if (rank.global_rank < 0) continue;
      meetings.back()[rank.global_rank] = group->recent_shares[index];
      const double held_up = static_cast<double>(rank.recently_held_up_us) / 1e3 /
                             static_cast<double>(std::max<uint64_t>(group->state.recent_ms, 1));
      double& on_host = meetings[0][rank.global_rank];
      on_host = std::max(on_host, std::min(held_up, 1.0));
    }
  }
  Shares sums;
  for (const Shares& meeting : meetings) {
    for (const auto& [rank, share] : meeting) {
      sums[rank] += share;
      found.ranks[rank].recent_share = std::max(found.ranks[rank].recent_share, share);
    }
  }
  for (const Shares& meeting : meetings) {
    const std::optional<int> rank = standing_out(meeting);
    if (rank && (!found.straggler || sums[*rank] > sums[*found.straggler])) found.straggler = rank;
  }
}

// A rank that is itself waiting, in another group or on its host, is not the cause.
std::optional<Findings::OpenCall> find_open_call(Summaries groups) {
  std::set<int> waiting;
  for (const GroupSummary* group : groups) {
    const JobState& state = group->state;
    const proto::Ranks are_waiting = proto::ranks_where(group->ranks.size(), [&](uint16_t rank) {
      const bool is_heard = !state.silent.contains(rank) && !group->ranks[rank].address.empty();
      return is_heard && (group->ranks[rank].observations.has_call_on_host ||
                          (state.open_call != 0 && !state.awaited.contains(rank) && !proto::is_rail(state)));
    });
    for (const int rank : global_ranks(*group, are_waiting)) waiting.insert(rank);
  }
  std::optional<Findings::OpenCall> open;
  std::pair<bool, uint64_t> best;
  for (const GroupSummary* group : groups) {
    const JobState& state = group->state;
    if (state.open_call == 0) continue;
    const std::vector<int> awaited = global_ranks(*group, state.awaited);
    std::vector<int> causes = awaited;
    std::erase_if(causes, [&](int rank) { return waiting.contains(rank); });
    // A rail's rank only carries for its host, and the rail's world knows which rank there is late.
    const std::pair order(!causes.empty() && !proto::is_rail(state), state.open_ms);
    if (open && order <= best) continue;
    best = order;
    open = {proto::lasting_name(state), state.open_call, state.open_call_text, state.open_ms,
            causes.empty() ? awaited : causes};
  }
  return open;
}

std::optional<Findings::NonFinite> non_finite_of(const std::optional<proto::Origin>& origin) {
  if (!origin) return std::nullopt;
  return {{origin->group_name, origin->event.call, origin->ranks, origin->event.ranks.empty()}};
}

std::vector<int> ranks_in(Summaries groups, proto::Ranks JobState::* kind) {
  std::set<int> ranks;
  for (const GroupSummary* group : groups) {
    for (const int rank : global_ranks(*group, group->state.*kind)) ranks.insert(rank);
  }
  return {ranks.begin(), ranks.end()};
}

void add_group(const GroupSummary& group, bool counts_calls, Findings& found) {
  const JobState& state = group.state;
  if (state.job_incarnation != 0) {
    found.reducers_in_use =
        found.has_started ? std::min(found.reducers_in_use, state.reducers_in_use) : state.reducers_in_use;
    found.has_started = true;
  }
  found.pool_size = std::max(found.pool_size, state.pool_size);
  if (counts_calls) {
    found.calls = std::max(found.calls, state.calls);
    found.calls_per_second = std::max(found.calls_per_second, group.calls_per_second);
  }
  found.bytes_per_second += group.bytes_per_second;
  found.recent_ms = std::max(found.recent_ms, state.recent_ms);
  found.generation = std::max(found.generation, state.generation);
  found.joiners = std::max(found.joiners, group.joiners);
  if (state.open_as == found.name || state.job == found.name || state.open_as == state.launch ||
      state.is_joiner)
    found.open_as = state.open_as;
  found.is_joiner = state.is_joiner;
  for (const proto::RankState& seen : group.ranks) {
    if (seen.global_rank < 0) continue;
    Findings::Rank& rank = found.ranks[seen.global_rank];
    if (rank.host.empty()) rank.host = seen.address.substr(0, seen.address.rfind(':'));
    rank.waited_seconds = std::max(rank.waited_seconds, static_cast<double>(seen.waited_us) / 1e6);
  }
  found.world_size = std::max({found.world_size, found.ranks.size(), group.ranks.size()});
}

}  // namespace

Findings find_in(std::string name, Summaries groups) {
  Findings found{.name = std::move(name)};
  const bool are_all_rails =
      std::ranges::all_of(groups, [](auto* group) { return proto::is_rail(group->state); });
  for (const GroupSummary* group : groups)
    add_group(*group, are_all_rails || !proto::is_rail(group->state), found);
  find_straggler(groups, found);
  found.open_call = find_open_call(groups);
  const std::vector<const proto::JobSnapshot*> snapshots(groups.begin(), groups.end());
  found.first_non_finite = non_finite_of(first_origin(snapshots));
  found.latest_non_finite = non_finite_of(latest_origin(snapshots));
  found.absent = ranks_in(groups, &JobState::absent);
  found.closed = ranks_in(groups, &JobState::closed);
  found.silent = ranks_in(groups, &JobState::silent);
  found.departed = ranks_in(groups, &JobState::departed);
  return found;
}

std::optional<Gain> gain_of(Summaries groups) {
  std::set<uint64_t> processes = {0};  // which a rank has until its first Observations
  std::map<uint64_t, std::vector<proto::Usage>> hosts;
  for (const GroupSummary* group : groups) {
    for (const proto::RankState& rank : group->ranks) {
      if (processes.insert(rank.observations.process).second)
        hosts[rank.host].push_back(rank.observations.recent);
    }
  }
  proto::Usage total;
  uint64_t late_us = 0;
  for (const auto& [id, usages] : hosts) {
    const proto::Usage host = usage_of_host(usages);
    total.add(host);
    late_us = std::max(late_us, host.late_us);
  }
  // A straggler's own host does not wait, and its time is lost all the same.
  total.late_us = late_us * hosts.size();
  return estimate_gain(total);
}

}  // namespace allsum::cli
