#include <fmt/core.h>

#include <algorithm>

#include "client/cli/status/summary.hpp"
#include "common/base/text.hpp"

namespace allsum::cli {
namespace {

using Row = std::vector<std::string>;

std::string gigabits(double bytes_per_second) { return fmt::format("{:.3f}", bytes_per_second * 8e-9); }

std::string show_age(uint64_t milliseconds) {
  const uint64_t seconds = milliseconds / 1000;
  if (seconds < 120) return cat(seconds, " s");
  if (seconds < 2 * 3600) return cat(seconds / 60, " min");
  return seconds < 48 * 3600 ? cat(seconds / 3600, " h") : cat(seconds / 86400, " days");
}

// Aligns the columns left. A row's last cell widens no column, so that it can hold a long error message.
std::string table(const std::vector<Row>& rows) {
  std::vector<size_t> widths(rows[0].size());
  for (const Row& row : rows) {
    for (size_t i = 0; i + 1 < row.size(); ++i) widths[i] = std::max(widths[i], row[i].size() + 2);
  }
  std::string text;
  for (const Row& row : rows) {
    for (size_t i = 0; i + 1 < row.size(); ++i) text += fmt::format("{:<{}}", row[i], widths[i]);
    text += row.back() + "\n";
  }
  return text;
}

Row row_of(const ReducerSummary& reducer) {
  if (!reducer.snapshot)
    return {reducer.address, (reducer.refused ? "REFUSED: " : "NO ANSWER: ") + printable(reducer.error)};
  const proto::ReducerState& state = reducer.snapshot->reducer;
  return {reducer.address,
          printable(state.version),
          show_age(state.uptime_ms),
          cat(state.jobs),
          gigabits(reducer.received_per_second),
          gigabits(reducer.sent_per_second),
          cat(state.view_changes),
          cat(state.refusals),
          cat(format_bytes(state.memory_reserved), " of ", format_bytes(state.memory_limit))};
}

// "rank 1 (10.0.0.5), rank 4 (10.0.0.8) and 9 more"
std::string name_ranks(const JobSummary& job, const proto::Ranks& ranks) {
  const size_t named = std::min<size_t>(ranks.size(), 4);
  std::string text;
  for (size_t i = 0; i < named; ++i) {
    text += cat(i == 0 ? "" : i + 1 == ranks.size() ? " and " : ", ", "rank ", ranks[i]);
    if (ranks[i] < job.ranks.size() && !job.ranks[ranks[i]].host.empty())
      text += cat(" (", printable(job.ranks[ranks[i]].host), ")");
  }
  return named < ranks.size() ? cat(text, " and ", ranks.size() - named, " more") : text;
}

std::string format_event(const JobSummary& job, const proto::NonFiniteEvent& event) {
  return cat("call ", event.call, ", ",
             event.ranks.empty() ? "where finite inputs overflowed" : "from " + name_ranks(job, event.ranks));
}

std::string format_job(const JobSummary& job) {
  const proto::JobState& state = job.state;
  if (state.is_joiner) {
    return cat("\njob ", quote(state.open_as),
               ": not seen on this pool\n  waiting to join: ", state.world_size, "\n");
  }
  std::string text = cat("\njob ", quote(state.job), ": ", job.phase(), ", ");
  if (state.generation > 0) text += cat("generation ", state.generation, ", ");
  text += cat(state.world_size, " ranks");
  if (state.job_incarnation != 0) {
    text += fmt::format(" on {} of {} reducers, at call {}, {:.1f} calls/s, {} Gbit/s", state.reducers_in_use,
                        state.pool_size, state.calls, job.calls_per_second, gigabits(job.bytes_per_second));
  }
  text += "\n";
  if (state.open_call != 0) {
    text += cat("  call ", state.open_call, ", ", printable(state.open_call_text), ", has waited ",
                show_age(state.open_ms), " for ", name_ranks(job, state.awaited), "\n");
  }
  if (!state.absent.empty()) text += cat("  not joined: ", name_ranks(job, state.absent), "\n");
  if (!state.closed.empty()) text += cat("  connection lost: ", name_ranks(job, state.closed), "\n");
  if (!state.silent.empty()) text += cat("  silent: ", name_ranks(job, state.silent), "\n");
  if (!state.departed.empty()) text += cat("  departed: ", name_ranks(job, state.departed), "\n");
  if (job.joiners > 0) text += cat("  waiting to join: ", job.joiners, "\n");
  if (job.straggler) {
    text += fmt::format("  straggler: {}; the others waited for it for {:.0f}% of the last {}\n",
                        name_ranks(job, {*job.straggler}), 100 * job.ranks[*job.straggler].recent_share,
                        show_age(state.recent_ms));
  }
  if (state.first_non_finite.call != 0)
    text += cat("  first NaN or Inf: ", format_event(job, state.first_non_finite), "\n");
  if (state.latest_non_finite.call > state.first_non_finite.call)
    text += cat("  latest that not all ranks sent: ", format_event(job, state.latest_non_finite), "\n");
  return text;
}

}  // namespace

std::string to_text(const PoolSummary& summary) {
  std::vector<Row> rows = {
      {"REDUCER", "VERSION", "UP", "JOBS", "IN Gbit/s", "OUT Gbit/s", "VIEW CHANGES", "REFUSALS", "MEMORY"}};
  for (const ReducerSummary& reducer : summary.reducers) rows.push_back(row_of(reducer));
  std::string text = table(rows);
  for (const JobSummary& job : summary.jobs) text += format_job(job);
  return text;
}

}  // namespace allsum::cli
