// Decides from the workers' ends and reports whether a failure ends the job, and with which exit status.
// docs/commands.md has the rules.
#pragma once

#include <map>
#include <vector>

#include "common/host/run_socket.hpp"

namespace allsum::cli {

enum class AfterFailure {
  kEnd,
  kEndUnlessRegrouping,  // the workers get a grace in which to show that they go on
  kKeepGoing,
};

class JobOutcome {
 public:
  explicit JobOutcome(AfterFailure rule) : rule_(rule) {}

  // Gives the key for its reports.
  uint64_t add_worker();
  bool knows(uint64_t key) const { return generations_.contains(key); }
  void hear(const host::RunReport& report);
  void note_failure(uint64_t worker, int status);

  bool has_failure() const { return !failures_.empty(); }
  bool has_used_pool() const { return has_used_pool_; }
  bool outlives_failures() const;
  // Whether the workers could still learn of a failure, and regroup.
  bool may_regroup() const { return rule_ == AfterFailure::kEndUnlessRegrouping && has_communicator_; }
  // That of the first failure, or 0. A worker that was killed does not count if the job has outlived it.
  int exit_status() const;

 private:
  struct Failure {
    uint64_t worker;
    int status;
  };

  AfterFailure rule_;
  std::map<uint64_t, uint32_t> generations_;  // by worker
  uint32_t newest_generation_ = 0;
  std::vector<Failure> failures_;
  bool has_used_pool_ = false;
  bool has_communicator_ = false;
  bool regroups_ = false;
};

}  // namespace allsum::cli
