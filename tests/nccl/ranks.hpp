// Runs of nccl-driver against the installed plugin, a process for each rank.
#pragma once

#include <deque>
#include <filesystem>
#include <sstream>

#include "tests/support/catch.hpp"
#include "tests/support/process.hpp"
#include "tests/support/temporary_folder.hpp"

namespace allsum::test {

// The driver's exit status when the plugin returns these.
constexpr int kInvalidArgument = 14, kInvalidUsage = 15, kRemoteError = 16;

// Installs the plugin in a temporary prefix, once, with liballsum beside it.
inline std::string installed_plugin() {
  static const TemporaryFolder prefix;
  std::string plugin = prefix.path + "/" ALLSUM_LIBDIR "/libnccl-net-allsum.so";
  if (std::filesystem::exists(plugin)) return plugin;
  Process install({ALLSUM_CMAKE, "--install", built("client/nccl"), "--prefix", prefix.path});
  if (install.wait() != 0) FAIL(install.err());
  std::filesystem::copy_file(built("lib/liballsum.so.0"),
                             std::filesystem::path(plugin).replace_filename("liballsum.so.0"));
  return plugin;
}

// Runs the test case once with each version of NCCL's tables.
inline Environment::value_type each_abi() { return {"DRIVER_ABI", GENERATE("7", "11")}; }

// The same with helper threads and without. The default depends on the machine.
inline Environment::value_type each_threading() { return {"ALLSUM_NET_THREADS", GENERATE("0", "2")}; }

class DriverRanks {
 public:
  // The last rank also gets `last_rank_only`.
  DriverRanks(size_t count, std::vector<std::string> scenario, const Environment& environment = {},
              const Environment& last_rank_only = {}) {
    scenario.insert(scenario.begin(), built("bin/nccl-driver"));
    for (size_t rank = 0; rank < count; ++rank) {
      // The first value given for a name stays.
      Environment variables = rank + 1 == count ? last_rank_only : Environment();
      variables.insert(environment.begin(), environment.end());
      variables.insert({{"RANK", std::to_string(rank)},
                        {"WORLD_SIZE", std::to_string(count)},
                        {"DRIVER_FOLDER", folder_.path},
                        {"ALLSUM_SERVERS", ""},
                        {"NCCL_NET_PLUGIN", installed_plugin()},
                        {"NCCL_SOCKET_IFNAME", "=lo"}});
      processes_.emplace_back(scenario, variables);
    }
  }

  Process& operator[](size_t rank) { return processes_.at(rank); }
  // Fails the test, showing the rank's log, unless it ends with this status.
  void require_status(size_t rank, int status) {
    const int actual = (*this)[rank].wait();
    INFO("rank " << rank << " said:\n" << (*this)[rank].err());
    REQUIRE(actual == status);
  }
  DriverRanks& succeed() {
    for (size_t rank = 0; rank < processes_.size(); ++rank) require_status(rank, 0);
    return *this;
  }
  // Makes a file for FileBootstrap::has_file.
  void tell(const std::string& name) const { folder_.write(name); }

  // The numbers after the first "NAME=" in a rank's log.
  std::vector<uint64_t> counters(const std::string& name, size_t rank = 0) {
    const std::string log = (*this)[rank].err();
    const size_t start = log.find(" " + name + "=");
    if (start == std::string::npos) FAIL("no " << name << " in:\n" << log);
    std::istringstream text(log.substr(start + name.size() + 2));
    std::vector<uint64_t> numbers;
    do {
      text >> numbers.emplace_back();
    } while (text.get() == ',');
    return numbers;
  }
  uint64_t counter(const std::string& name, size_t rank = 0) { return counters(name, rank).at(0); }

 private:
  TemporaryFolder folder_;
  std::deque<Process> processes_;
};

}  // namespace allsum::test
