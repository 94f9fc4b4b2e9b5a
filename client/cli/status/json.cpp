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

Json text_or_null(const std::string& text) { return text.empty() ? Json() : Json(printable(text)); }

Json describe(const std::optional<Findings::NonFinite>& event) {
  return event ? Json{{"call", event->call}, {"ranks", event->ranks}, {"group", printable(event->group)}}
               : Json();
}

Json describe(const std::optional<Findings::OpenCall>& open) {
  if (!open) return {};
  return {{"call", open->call},
          {"description", printable(open->text)},
          {"seconds", seconds(open->ms)},
          {"ranks", open->ranks},
          {"group", printable(open->group)}};
}

Json describe(const std::optional<Gain>& gain) {
  if (!gain) return {};
  return {{"bytes_per_second", gain->bytes_per_second},
          {"pace", gain->pace_name()},
          {"reducer", text_or_null(gain->reducer)},
          {"estimate_over_ring", gain->over_ring ? Json(*gain->over_ring) : Json()},
          {"is_upper_bound", gain->is_upper_bound}};
}

Json describe(const Findings& found) {
  Json ranks = Json::array();
  for (const auto& [number, rank] : found.ranks) {
    ranks.push_back({{"rank", number},
                     {"host", text_or_null(rank.host)},
                     {"wait_seconds", rank.waited_seconds},
                     {"recent_wait_share", rank.recent_share}});
  }
  return {{"name", printable(found.name)},
          {"state", found.phase()},
          {"world_size", found.world_size},
          {"reducers", found.pool_size},
          {"reducers_in_use", found.reducers_in_use},
          {"calls", found.calls},
          {"calls_per_second", found.calls_per_second},
          {"bytes_per_second", found.bytes_per_second},
          {"straggler", found.straggler ? Json(*found.straggler) : Json()},
          {"waiting", describe(found.open_call)},
          {"first_non_finite", describe(found.first_non_finite)},
          {"latest_non_finite", describe(found.latest_non_finite)},
          {"absent", found.absent},
          {"lost", found.closed},
          {"silent", found.silent},
          {"ranks", ranks},
          {"generation", found.generation},
          {"departed", found.departed},
          {"joiners", found.joiners},
          {"join_name", text_or_null(found.open_as)},
          {"is_joiner", found.is_joiner}};
}

Json describe_job(const JobSummary& job) {
  Json entry = describe(job);
  entry["gain"] = describe(job.gain);
  for (const Findings& group : job.groups) entry["groups"].push_back(describe(group));
  return entry;
}

}  // namespace

std::string to_json(const PoolSummary& summary) {
  Json report = {{"reducers", Json::array()}, {"jobs", Json::array()}};
  for (const ReducerSummary& reducer : summary.reducers) report["reducers"].push_back(describe(reducer));
  for (const JobSummary& job : summary.jobs) report["jobs"].push_back(describe_job(job));
  return report.dump() + "\n";
}

}  // namespace allsum::cli
