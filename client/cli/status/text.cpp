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
std::string name_ranks(const Findings& job, const std::vector<int>& ranks) {
  const size_t named = std::min<size_t>(ranks.size(), 4);
  std::string text;
  for (size_t i = 0; i < named; ++i) {
    text += cat(i == 0 ? "" : i + 1 == ranks.size() ? " and " : ", ", "rank ", ranks[i]);
    if (const auto rank = job.ranks.find(ranks[i]); rank != job.ranks.end() && !rank->second.host.empty())
      text += cat(" (", printable(rank->second.host), ")");
  }
  return named < ranks.size() ? cat(text, " and ", ranks.size() - named, " more") : text;
}

// "0-3", "1,5" or "0,8,16,24,...,56"
std::string list_ranks(const Findings& group) {
  std::vector<std::string> runs;
  for (auto rank = group.ranks.begin(); rank != group.ranks.end(); ++rank) {
    const int first = rank->first;
    while (std::next(rank) != group.ranks.end() && std::next(rank)->first - 1 == rank->first) ++rank;
    runs.push_back(first == rank->first ? cat(first) : cat(first, "-", rank->first));
  }
  if (runs.size() > 6) runs.erase(runs.begin() + 4, runs.end() - 2), runs[4] = "...";
  std::string text;
  for (const std::string& run : runs) text += cat(text.empty() ? "" : ",", run);
  const size_t unknown = group.world_size - group.ranks.size();
  return unknown > 0 ? cat(text, " and ", unknown, " not joined") : text;
}

// Without the job's name, which the heading has.
std::string short_name(const JobSummary& job, std::string_view group) {
  if (group.starts_with(job.name + "/")) group.remove_prefix(job.name.size() + 1);
  return printable(group);
}

// Each group counts its own calls.
std::string name_call(const JobSummary& job, uint64_t call, const std::string& group) {
  const bool is_plain = job.groups.size() == 1 && job.groups[0].name == group;
  return cat("call ", call, is_plain ? "" : " of " + short_name(job, group));
}

std::string format_event(const JobSummary& job, const Findings::NonFinite& event) {
  return cat(
      name_call(job, event.call, event.group), ", ",
      event.has_overflowed ? "where finite inputs overflowed" : "from " + name_ranks(job, event.ranks));
}

std::string format_troubles(const JobSummary& job) {
  std::string text;
  if (const auto& open = job.open_call) {
    text += cat("  ", name_call(job, open->call, open->group), ", ", printable(open->text), ", has waited ",
                show_age(open->ms), " for ", name_ranks(job, open->ranks), "\n");
  }
  if (!job.absent.empty()) text += cat("  not joined: ", name_ranks(job, job.absent), "\n");
  if (!job.closed.empty()) text += cat("  connection lost: ", name_ranks(job, job.closed), "\n");
  if (!job.silent.empty()) text += cat("  silent: ", name_ranks(job, job.silent), "\n");
  if (!job.departed.empty()) text += cat("  departed: ", name_ranks(job, job.departed), "\n");
  if (job.joiners > 0) text += cat("  waiting to join: ", job.joiners, "\n");
  if (job.straggler) {
    text += fmt::format("  straggler: {}; the others waited for it for {:.0f}% of the last {}\n",
                        name_ranks(job, {*job.straggler}), 100 * job.ranks.at(*job.straggler).recent_share,
                        show_age(job.recent_ms));
  }
  const auto &first = job.first_non_finite, &latest = job.latest_non_finite;
  if (first) text += cat("  first NaN or Inf: ", format_event(job, *first), "\n");
  if (first && latest && (latest->call != first->call || latest->group != first->group))
    text += cat("  latest that not all ranks sent: ", format_event(job, *latest), "\n");
  return text;
}

std::string format_groups(const JobSummary& job) {
  std::vector<Row> rows = {{"", "RANKS", "STATE", "CALLS", "CALLS/s", "Gbit/s", "GROUP"}};
  for (const Findings& group : job.groups) {
    rows.push_back({"", list_ranks(group), group.phase(), cat(group.calls),
                    fmt::format("{:.1f}", group.calls_per_second), gigabits(group.bytes_per_second),
                    short_name(job, group.name)});
  }
  return table(rows);
}

std::string format_job(const JobSummary& job) {
  if (job.is_joiner)
    return cat("\njob ", quote(job.open_as), ": not seen on this pool\n  waiting to join: ", job.world_size,
               "\n");
  std::string text = cat("\njob ", quote(job.name), ": ", job.phase(), ", ");
  if (job.generation > 0) text += cat("generation ", job.generation, ", ");
  text += cat(job.world_size, " ranks");
  if (job.has_started) {
    text += fmt::format(" on {} of {} reducers, at call {}, {:.1f} calls/s, {} Gbit/s", job.reducers_in_use,
                        job.pool_size, job.calls, job.calls_per_second, gigabits(job.bytes_per_second));
  }
  text += "\n";
  if (job.gain) text += cat("  ", describe(*job.gain), "\n");
  const bool shows_groups = job.groups.size() > 1 || job.ranks.size() < job.world_size;
  return cat(text, format_troubles(job), shows_groups ? format_groups(job) : "");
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
