// Merges the reducers' snapshots into one summary of the pool and its jobs.
#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "client/cli/status/findings.hpp"
#include "client/cli/status/query.hpp"

namespace allsum::cli {

struct ReducerSummary : StatusReply {
  double received_per_second = 0;  // bytes
  double sent_per_second = 0;
};

// A launch, or processes that ask to join a job which the pool does not have.
struct JobSummary : Findings {
  std::optional<Gain> gain;
  std::vector<Findings> groups;  // each communicator in its current generation, with its rails
};

struct PoolSummary {
  std::vector<ReducerSummary> reducers;
  std::vector<JobSummary> jobs;
};

// Takes two rounds of replies from the same pool. Rates come from their difference.
PoolSummary summarize(std::span<const StatusReply> before, std::span<const StatusReply> after);

std::string to_text(const PoolSummary& summary);
std::string to_json(const PoolSummary& summary);  // one line

}  // namespace allsum::cli
