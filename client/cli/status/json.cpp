#include <nlohmann/json.hpp>

#include "client/cli/status/summary.hpp"
#include "common/base/text.hpp"

namespace allsum::cli {
namespace {

using Json = nlohmann::ordered_json;

double seconds(uint64_t milliseconds) { return static_cast<double>(milliseconds) / 1e3; }

Json describe(const ReducerSummary& reducer) {
  if (!reducer.snapshot)
    return {{"address", reducer.address}, {"reachable", false}, {"error", printable(reducer.error)}};
  const proto::ReducerState& state = reducer.snapshot->reducer;
  return {{"address", reducer.address},
          {"reachable", true},
          {"version", printable(state.version)},
          {"uptime_seconds", seconds(state.uptime_ms)},
          {"threads", state.threads},
          {"jobs", state.jobs},
          {"received_bytes_per_second", reducer.received_per_second},
          {"sent_bytes_per_second", reducer.sent_per_second},
          {"memory_reserved_bytes", state.memory_reserved},
          {"memory_limit_bytes", state.memory_limit},
          {"view_changes", state.view_changes},
          {"refusals", state.refusals}};
}

Json describe(const proto::NonFiniteEvent& event) {
  return event.call == 0 ? Json() : Json{{"call", event.call}, {"ranks", event.ranks}};
}

Json describe(const JobSummary& job) {
  const proto::JobState& state = job.state;
  Json ranks = Json::array();
  for (const RankSummary& rank : job.ranks) {
    ranks.push_back({{"host", rank.host.empty() ? Json() : Json(printable(rank.host))},
                     {"wait_seconds", rank.waited_seconds},
                     {"recent_wait_share", rank.recent_share}});
  }
  const Json waiting = {{"call", state.open_call},
                        {"description", printable(state.open_call_text)},
                        {"seconds", seconds(state.open_ms)},
                        {"ranks", state.awaited}};
  return {{"name", printable(state.job)},
          {"state", job.phase()},
          {"world_size", state.world_size},
          {"reducers", state.pool_size},
          {"reducers_in_use", state.reducers_in_use},
          {"calls", state.calls},
          {"calls_per_second", job.calls_per_second},
          {"bytes_per_second", job.bytes_per_second},
          {"straggler", job.straggler ? Json(*job.straggler) : Json()},
          {"waiting", state.open_call != 0 ? waiting : Json()},
          {"first_non_finite", describe(state.first_non_finite)},
          {"latest_non_finite", describe(state.latest_non_finite)},
          {"absent", state.absent},
          {"lost", state.closed},
          {"silent", state.silent},
          {"ranks", ranks},
          {"generation", state.generation},
          {"departed", state.departed},
          {"joiners", job.joiners},
          {"join_name", state.open_as.empty() ? Json() : Json(printable(state.open_as))},
          {"is_joiner", state.is_joiner}};
}

}  // namespace

std::string to_json(const PoolSummary& summary) {
  Json report = {{"reducers", Json::array()}, {"jobs", Json::array()}};
  for (const ReducerSummary& reducer : summary.reducers) report["reducers"].push_back(describe(reducer));
  for (const JobSummary& job : summary.jobs) report["jobs"].push_back(describe(job));
  return report.dump() + "\n";
}

}  // namespace allsum::cli
