#include "client/cli/launch/job_outcome.hpp"

#include <algorithm>
#include <csignal>

#include "common/base/random.hpp"

namespace allsum::cli {

using host::RunReport;

uint64_t JobOutcome::add_worker() { return generations_.emplace(random_id(), 0).first->first; }

void JobOutcome::hear(const RunReport& report) {
  const auto worker = generations_.find(report.key);
  if (worker == generations_.end()) return;
  has_used_pool_ |= report.kind == RunReport::kUsesPool;
  has_communicator_ |= report.kind == RunReport::kCreation;
  regroups_ |= report.kind == RunReport::kRegroups;
  const bool replaces =
      report.kind == RunReport::kCreationAfterLoss || report.kind == RunReport::kCreationAfterAbort;
  // A job that regroups may create further communicators in each generation, and not as many on each rank.
  if (report.kind != RunReport::kNewGeneration && (regroups_ || !replaces)) return;
  worker->second = std::max({worker->second + 1, report.generation, newest_generation_});
  // Ordinary programs abort too, as NCCL does when it closes a communicator.
  if (report.kind == RunReport::kCreationAfterAbort && !has_failure()) return;
  newest_generation_ = std::max(newest_generation_, worker->second);
}

void JobOutcome::note_failure(uint64_t worker, int status) { failures_.push_back({worker, status}); }

bool JobOutcome::outlives_failures() const {
  if (rule_ == AfterFailure::kEndUnlessRegrouping) return regroups_ || newest_generation_ > 0;
  return rule_ == AfterFailure::kKeepGoing;
}

int JobOutcome::exit_status() const {
  for (const Failure& failure : failures_) {
    const bool was_preempted = failure.status == 128 + SIGKILL || failure.status == 128 + SIGTERM;
    if (!was_preempted || generations_.at(failure.worker) >= newest_generation_) return failure.status;
  }
  return 0;
}

}  // namespace allsum::cli
