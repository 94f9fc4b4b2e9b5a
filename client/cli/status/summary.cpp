#include "client/cli/status/summary.hpp"

#include <algorithm>
#include <map>
#include <tuple>

#include "proto/current_jobs.hpp"

namespace allsum::cli {
namespace {

using proto::JobSnapshot;
using proto::JobState;

// Every call waits briefly for its last rank, so only a longer wait is reported.
constexpr uint64_t kLeastOpenMs = 1000;

using Intervals = std::vector<std::pair<Time, Time>>;

struct MergedGroup : GroupSummary {
  std::vector<Intervals> long_waits;  // by rank: from all reducers, on this machine's clock
};

auto key_of(const JobState& job) {
  return std::tuple(job.job, job.job_incarnation, job.world_size, job.generation);
}

void merge_open_call(JobState& known, const JobState& update) {
  if (update.open_ms < kLeastOpenMs || (known.open_call != 0 && known.open_call < update.open_call)) return;
  if (known.open_call != update.open_call) {
    known.open_call = update.open_call;
    known.open_call_text = update.open_call_text;
    known.open_ms = 0;
    known.awaited.clear();
  }
  known.open_ms = std::max(known.open_ms, update.open_ms);
  known.awaited = union_of(known.awaited, update.awaited);
}

void merge(MergedGroup& summary, const JobSnapshot& job, Time taken) {
  JobState& known = summary.state;
  const JobState& update = job.state;
  if (summary.ranks.empty()) {
    known = {.job = update.job,
             .job_incarnation = update.job_incarnation,
             .world_size = update.world_size,
             .pool_size = update.pool_size,
             .generation = update.generation,
             .open_as = update.open_as,
             .is_joiner = update.is_joiner,
             .launch = update.launch};
    known.reducers_in_use = update.reducers_in_use;
    summary.ranks.resize(update.world_size);
    summary.recent_shares.resize(update.world_size);
    summary.long_waits.resize(update.world_size);
  }
  known.reducers_in_use = std::min(known.reducers_in_use, update.reducers_in_use);
  known.calls = std::max(known.calls, update.calls);
  known.recent_ms = std::max(known.recent_ms, update.recent_ms);
  known.absent = union_of(known.absent, update.absent);
  known.closed = union_of(known.closed, update.closed);
  known.silent = union_of(known.silent, update.silent);
  known.departed = union_of(known.departed, update.departed);
  merge_open_call(known, update);
  keep_earlier(known.first_non_finite, update.first_non_finite);
  keep_later(known.latest_non_finite, update.latest_non_finite);

  // Reducers wait for a rank at the same time, so take the longest wait and not the sum.
  for (size_t index = 0; index < summary.ranks.size(); ++index) {
    proto::RankState& rank = summary.ranks[index];
    const proto::RankState& seen = job.ranks[index];
    if (rank.address.empty()) rank.address = seen.address;
    if (rank.observations.process == 0) rank.observations = seen.observations;
    rank.global_rank = std::max(rank.global_rank, seen.global_rank);
    rank.host = std::max(rank.host, seen.host);
    rank.waited_us = std::max(rank.waited_us, seen.waited_us);
    rank.recently_held_up_us = std::max(rank.recently_held_up_us, seen.recently_held_up_us);
    for (const proto::LongWait& wait : seen.long_waits) {
      const Time end = taken - std::chrono::milliseconds(wait.ended_ms_ago);
      summary.long_waits[index].emplace_back(end - std::chrono::milliseconds(wait.ms), end);
    }
    if (update.recent_ms == 0) continue;
    const double share =
        static_cast<double>(seen.recently_waited_us) / 1e3 / static_cast<double>(update.recent_ms);
    summary.recent_shares[index] = std::max(summary.recent_shares[index], std::min(share, 1.0));
  }
}

// A small call goes to one reducer, so each may have seen only a part of the waits for a rank.
void join_long_waits(Intervals& waits, uint64_t recent_ms, double& share) {
  if (waits.empty() || recent_ms == 0) return;
  std::ranges::sort(waits);
  std::chrono::duration<double, std::milli> total{};
  Time counted_until = waits.front().first;
  for (const auto& [from, until] : waits) {
    if (until <= counted_until) continue;
    total += until - std::max(from, counted_until);
    counted_until = until;
  }
  share = std::clamp(total.count() / static_cast<double>(recent_ms), share, 1.0);
}

JobSummary summarize_launch(const std::string& name, std::span<const GroupSummary* const> groups) {
  JobSummary job{find_in(name, groups), gain_of(groups)};
  if (job.gain && job.straggler && job.gain->pace == proto::Pace::kFirstAnswers)
    job.gain->has_straggler = true;
  std::map<std::string, std::vector<const GroupSummary*>> with_rails;
  for (const GroupSummary* group : groups)
    with_rails[proto::name_without_rail(group->state)].push_back(group);
  for (const auto& [group, parts] : with_rails) job.groups.push_back(find_in(group, parts));
  // The widest first, since the others are parts of it.
  std::ranges::sort(job.groups, [](const Findings& one, const Findings& other) {
    return std::tie(other.world_size, one.name) < std::tie(one.world_size, other.name);
  });
  return job;
}

}  // namespace

PoolSummary summarize(std::span<const StatusReply> before, std::span<const StatusReply> after) {
  PoolSummary summary;
  std::map<decltype(key_of({})), MergedGroup> jobs;
  for (const StatusReply& latest : after) {
    ReducerSummary& reducer = summary.reducers.emplace_back(ReducerSummary{latest});
    if (!reducer.snapshot) continue;
    const proto::Snapshot& now = *reducer.snapshot;
    for (const JobSnapshot& job : now.jobs) merge(jobs[key_of(job.state)], job, latest.began);

    const auto same = std::ranges::find_if(before, [&](const StatusReply& reply) {
      return reply.snapshot && reply.snapshot->reducer.instance == now.reducer.instance;
    });
    if (same == before.end()) continue;
    const std::optional<proto::Snapshot>& then = same->snapshot;
    const double seconds = static_cast<double>(now.reducer.uptime_ms - then->reducer.uptime_ms) / 1e3;
    const auto rate = [seconds](uint64_t from, uint64_t to) {
      return seconds > 0 && to > from ? static_cast<double>(to - from) / seconds : 0;
    };
    reducer.received_per_second = rate(then->reducer.received_bytes, now.reducer.received_bytes);
    reducer.sent_per_second = rate(then->reducer.sent_bytes, now.reducer.sent_bytes);

    std::map<decltype(key_of({})), const JobState*> earlier;
    for (const JobSnapshot& job : then->jobs) earlier[key_of(job.state)] = &job.state;
    for (const JobSnapshot& job : now.jobs) {
      const JobState* was = earlier[key_of(job.state)];
      MergedGroup& merged = jobs[key_of(job.state)];
      if (was == nullptr && job.state.generation > 0) {
        // It has begun since the first round. What the last generation did meanwhile has gone with it.
        merged.bytes_per_second += rate(0, job.state.result_bytes);
        merged.calls_per_second = std::max(merged.calls_per_second, rate(0, job.state.calls));
      }
      if (was == nullptr) continue;
      merged.bytes_per_second += rate(was->result_bytes, job.state.result_bytes);
      // A reducer that the job has only just begun to use had no call number in the first round.
      if (was->calls != 0)
        merged.calls_per_second = std::max(merged.calls_per_second, rate(was->calls, job.state.calls));
    }
  }
  std::vector<JobState> states;
  states.reserve(jobs.size());
  for (const auto& [key, job] : jobs) states.push_back(job.state);
  const std::vector<bool> hidden = proto::find_hidden(states);
  std::map<std::pair<std::string, bool>, std::vector<const GroupSummary*>> launches;
  for (size_t index = 0; auto& [key, job] : jobs) {
    if (hidden[index++]) continue;
    job.joiners = proto::count_joiners(job.state, states);
    for (size_t rank = 0; rank < job.ranks.size(); ++rank)
      join_long_waits(job.long_waits[rank], job.state.recent_ms, job.recent_shares[rank]);
    launches[{job.state.is_joiner ? job.state.job : job.state.launch, job.state.is_joiner}].push_back(&job);
  }
  for (const auto& [key, groups] : launches) summary.jobs.push_back(summarize_launch(key.first, groups));
  return summary;
}

}  // namespace allsum::cli
