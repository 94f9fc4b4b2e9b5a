#include "server/core/metrics.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <map>

#include "common/base/text.hpp"
#include "proto/current_jobs.hpp"
#include "proto/launches.hpp"

namespace allsum::server {
namespace {

// A label's value. quote() escapes the backslashes that printable() has made, as the format requires.
std::string label(std::string_view text) { return quote(printable(text)); }

std::string seconds(uint64_t microseconds) {
  return fmt::format("{}.{:06}", microseconds / 1'000'000, microseconds % 1'000'000);
}

// The heading and the samples of one metric.
struct MetricFamily {
  MetricFamily(std::string_view metric, std::string_view help)
      : name(metric),
        text(cat("# HELP ", name, " ", help, "\n# TYPE ", name,
                 name.ends_with("_total") ? " counter\n" : " gauge\n")) {}

  void add(const std::string& labels, const std::string& value) {
    text += cat(name, "{", labels, "} ", value, "\n");
  }

  std::string_view name;
  std::string text;
};

std::string metric(std::string_view name, std::string_view help, uint64_t value) {
  return cat(MetricFamily(name, help).text, name, " ", value, "\n");
}

std::string of_rank(const std::string& labels, int rank) { return cat(labels, ",rank=\"", rank, "\""); }

std::string labels_of(const proto::JobState& group) {
  return cat("name=", label(group.launch), ",group=", label(proto::lasting_name(group)));
}

struct JobMetrics {
  void add_group(const proto::JobSnapshot& group, size_t waiting_to_join);
  void add_launch(const std::string& launch, proto::Groups groups);
  std::string text() const {
    return cat(ranks.text, world_size.text, generation.text, joiners.text, reducers_out.text, bytes.text,
               stalled.text, waits.text, awaited.text, non_finite.text, non_finite_time.text);
  }

  MetricFamily ranks{"allsum_job_ranks", "Ranks that are connected, by communicator."};
  MetricFamily world_size{"allsum_job_world_size", "Ranks that the group has."};
  MetricFamily generation{"allsum_job_generation", "How often the group's ranks have changed."};
  MetricFamily joiners{"allsum_job_joiners", "Processes that wait to join the group."};
  MetricFamily reducers_out{"allsum_job_reducers_out",
                            "Reducers of its pool that the group is running without."};
  MetricFamily bytes{"allsum_job_result_bytes_total", "The size of the group's results from this reducer."};
  MetricFamily stalled{"allsum_job_stalled_seconds",
                       "The age of the oldest chunk that only some ranks have sent."};
  MetricFamily waits{"allsum_rank_wait_seconds_total", "How long the other ranks have waited for this one."};
  MetricFamily awaited{"allsum_rank_awaited", "1 for a rank that has held up a chunk for a second or more."};
  MetricFamily non_finite{"allsum_rank_first_non_finite_call",
                          "For the ranks that sent the job's first NaN or Inf, the number of that call."};
  MetricFamily non_finite_time{"allsum_rank_first_non_finite_time_seconds", "The Unix time of that call."};
};

void JobMetrics::add_group(const proto::JobSnapshot& group, size_t waiting_to_join) {
  const proto::JobState& state = group.state;
  const std::string labels = labels_of(state);
  size_t connected = 0;
  std::map<int, uint64_t> waited_us;  // a program may give two ranks one number
  for (uint16_t index = 0; const proto::RankState& rank : group.ranks) {
    const bool is_out = state.silent.contains(index) || state.departed.contains(index);
    connected += rank.address.empty() || is_out ? 0 : 1;
    if (rank.global_rank >= 0) waited_us[rank.global_rank] += rank.waited_us;
    ++index;
  }
  for (const auto& [rank, us] : waited_us) waits.add(of_rank(labels, rank), seconds(us));
  ranks.add(labels, cat(connected));
  world_size.add(labels, cat(state.world_size));
  generation.add(labels, cat(state.generation));
  joiners.add(labels, cat(waiting_to_join));
  reducers_out.add(labels, cat(state.pool_size - state.reducers_in_use));
  bytes.add(labels, cat(state.result_bytes));
  stalled.add(labels, seconds(state.open_ms * 1000));
  // A rail's rank only carries for its host, and the rail's world knows which rank there is late.
  if (state.open_ms < 1000 || proto::is_rail(state)) return;
  for (const int rank : global_ranks(group, state.awaited)) awaited.add(of_rank(labels, rank), "1");
}

void JobMetrics::add_launch(const std::string& launch, proto::Groups groups) {
  std::map<int, uint64_t> held_up_us;
  for (const proto::JobSnapshot* group : groups) {
    for (const proto::RankState& rank : group->ranks) {
      const uint64_t us = rank.observations.held_up_us;
      if (us > 0) held_up_us[rank.global_rank] = std::max(held_up_us[rank.global_rank], us);
    }
  }
  // No group has an empty name, so that one stands for the calls within hosts.
  for (const auto& [rank, us] : held_up_us)
    waits.add(of_rank(cat("name=", launch, ",group=\"\""), rank), seconds(us));

  const std::optional<proto::Origin> origin = first_origin(groups);
  if (!origin) return;
  for (const int rank : origin->ranks) {
    const std::string labels = of_rank(cat("name=", launch, ",group=", label(origin->group_name)), rank);
    non_finite.add(labels, cat(origin->event.call));
    non_finite_time.add(labels, seconds(origin->event.at_us));
  }
}

std::string job_metrics(const std::vector<proto::JobSnapshot>& jobs) {
  std::vector<proto::JobState> states(jobs.size());
  std::ranges::transform(jobs, states.begin(), &proto::JobSnapshot::state);
  const std::vector<bool> hidden = proto::find_hidden(states);
  // A series must not appear twice, so of jobs with one name only the newest, which comes last, is shown.
  std::map<std::string, const proto::JobSnapshot*> newest;
  for (size_t index = 0; index < jobs.size(); ++index) {
    if (!hidden[index] && !states[index].is_joiner) newest[labels_of(states[index])] = &jobs[index];
  }
  JobMetrics metrics;
  std::map<std::string, std::vector<const proto::JobSnapshot*>> launches;
  for (const auto& [labels, group] : newest) {
    metrics.add_group(*group, proto::count_joiners(group->state, states));
    launches[label(group->state.launch)].push_back(group);
  }
  for (const auto& [launch, groups] : launches) metrics.add_launch(launch, groups);
  return metrics.text();
}

}  // namespace

std::string prometheus_text(const proto::Snapshot& snapshot) {
  const proto::ReducerState& state = snapshot.reducer;
  MetricFamily build("allsum_build_info", "1, with the reducer's version.");
  build.add("version=" + label(state.version), "1");
  return cat(build.text, metric("allsum_uptime_seconds", "Since the start.", state.uptime_ms / 1000),
             metric("allsum_received_bytes_total", "Payload from workers.", state.received_bytes),
             metric("allsum_sent_bytes_total", "Payload to workers.", state.sent_bytes),
             metric("allsum_chunks_total", "Chunks answered.", state.chunks),
             metric("allsum_calls_total", "Calls that jobs have made while using this reducer.", state.calls),
             metric("allsum_jobs", "Jobs being served or forming.", state.jobs),
             metric("allsum_memory_reserved_bytes", "Memory set aside for jobs.", state.memory_reserved),
             metric("allsum_memory_limit_bytes", "The value of --memory.", state.memory_limit),
             metric("allsum_view_changes_total", "Failovers and returns: times a job changed its reducers.",
                    state.view_changes),
             metric("allsum_refusals_total", "Connections turned away.", state.refusals),
             job_metrics(snapshot.jobs));
}

}  // namespace allsum::server
