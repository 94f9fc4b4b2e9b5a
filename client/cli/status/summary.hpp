// Merges the reducers' snapshots into one summary of the pool and its jobs.
#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "client/cli/status/query.hpp"

namespace allsum::cli {

struct ReducerSummary : StatusReply {
  double received_per_second = 0;  // bytes
  double sent_per_second = 0;
};

struct RankSummary {
  std::string host;  // empty unless it is connected
  double waited_seconds = 0;
  double recent_share = 0;                        // the share of the recent time that others waited for it
  std::vector<std::pair<Time, Time>> long_waits;  // from all reducers, on this machine's clock
};

struct JobSummary {
  // Merged from all reducers. It names an open call only once that call has waited for a second.
  proto::JobState state;
  std::vector<RankSummary> ranks;
  std::optional<uint16_t> straggler;
  size_t joiners = 0;  // processes that wait to join it
  double bytes_per_second = 0;
  double calls_per_second = 0;

  const char* phase() const {
    return state.job_incarnation == 0 ? "forming" : state.open_call != 0 ? "waiting" : "running";
  }
};

struct PoolSummary {
  std::vector<ReducerSummary> reducers;
  std::vector<JobSummary> jobs;  // each in its current generation
};

// Takes two rounds of replies from the same pool. Rates come from their difference.
PoolSummary summarize(std::span<const StatusReply> before, std::span<const StatusReply> after);

std::string to_text(const PoolSummary& summary);
std::string to_json(const PoolSummary& summary);  // one line

}  // namespace allsum::cli
