#include "server/core/metrics.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <map>

#include "common/base/text.hpp"
#include "proto/current_jobs.hpp"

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

std::string job_metrics(const std::vector<proto::JobSnapshot>& jobs) {
  MetricFamily ranks("allsum_job_ranks", "Ranks that are connected, by communicator.");
  MetricFamily world_size("allsum_job_world_size", "Ranks that the job has.");
  MetricFamily generation("allsum_job_generation", "How often the job's ranks have changed.");
  MetricFamily joiners("allsum_job_joiners", "Processes that wait to join the job.");
  MetricFamily reducers_out("allsum_job_reducers_out",
                            "Reducers of its pool that the job is running without.");
  MetricFamily bytes("allsum_job_result_bytes_total", "The size of the job's results from this reducer.");
  MetricFamily stalled("allsum_job_stalled_seconds",
                       "The age of the oldest chunk that only some ranks have sent.");
  MetricFamily waits("allsum_rank_wait_seconds_total", "How long the other ranks have waited for this one.");
  MetricFamily awaited("allsum_rank_awaited", "1 for a rank that has held up a chunk for a second or more.");
  MetricFamily non_finite("allsum_rank_first_non_finite_call",
                          "For the ranks that sent the job's first NaN or Inf, the number of that call.");

  std::vector<proto::JobState> states(jobs.size());
  std::ranges::transform(jobs, states.begin(), &proto::JobSnapshot::state);
  const std::vector<bool> hidden = proto::find_hidden(states);
  // A series must not appear twice, so of jobs with one name only the newest, which comes last, is shown.
  std::map<std::string, const proto::JobSnapshot*> newest;
  for (size_t index = 0; index < jobs.size(); ++index) {
    if (!hidden[index] && !states[index].is_joiner)
      newest["name=" + label(proto::lasting_name(states[index]))] = &jobs[index];
  }
  for (const auto& entry : newest) {
    const std::string& name = entry.first;
    const proto::JobSnapshot* job = entry.second;
    const proto::JobState& state = job->state;
    const auto of_rank = [&name](size_t rank) { return cat(name, ",rank=\"", rank, "\""); };
    size_t connected = 0;
    for (uint16_t rank = 0; rank < state.world_size; ++rank) {
      const bool is_out = state.silent.contains(rank) || state.departed.contains(rank);
      connected += job->ranks[rank].address.empty() || is_out ? 0 : 1;
      waits.add(of_rank(rank), seconds(job->ranks[rank].waited_us));
    }
    ranks.add(name, cat(connected));
    world_size.add(name, cat(state.world_size));
    generation.add(name, cat(state.generation));
    joiners.add(name, cat(proto::count_joiners(state, states)));
    reducers_out.add(name, cat(state.pool_size - state.reducers_in_use));
    bytes.add(name, cat(state.result_bytes));
    stalled.add(name, seconds(state.open_ms * 1000));
    if (state.open_ms >= 1000) {
      for (const uint16_t rank : state.awaited) awaited.add(of_rank(rank), "1");
    }
    for (const uint16_t rank : state.first_non_finite.ranks)
      non_finite.add(of_rank(rank), cat(state.first_non_finite.call));
  }
  return cat(ranks.text, world_size.text, generation.text, joiners.text, reducers_out.text, bytes.text,
             stalled.text, waits.text, awaited.text, non_finite.text);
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
