// Runs of nccl-driver against the installed plugin, a process for each rank.
#pragma once

#include <deque>

#include "tests/support/process.hpp"
#include "tests/support/temporary_folder.hpp"

namespace allsum::test {

// The driver's exit status when the plugin returns these.
constexpr int kInvalidArgument = 14, kInvalidUsage = 15, kRemoteError = 16;

// Installs the plugin in a temporary prefix, once, with liballsum beside it.
std::string installed_plugin();

class DriverRanks {
 public:
  // The last rank also gets `last_rank_only`.
  DriverRanks(size_t count, std::vector<std::string> scenario, const Environment& environment = {},
              const Environment& last_rank_only = {});

  Process& operator[](size_t rank) { return processes_.at(rank); }
  // Fails the test, showing the rank's log, unless it ends with this status.
  void require_status(size_t rank, int status);
  DriverRanks& succeed();
  // Makes a file for FileBootstrap::has_file.
  void tell(const std::string& name) const { folder_.write(name); }

  // The numbers after the first "NAME=" in a rank's log.
  std::vector<uint64_t> counters(const std::string& name, size_t rank = 0);
  uint64_t counter(const std::string& name, size_t rank = 0) { return counters(name, rank).at(0); }

 private:
  TemporaryFolder folder_;
  std::deque<Process> processes_;
};

}  // namespace allsum::test
