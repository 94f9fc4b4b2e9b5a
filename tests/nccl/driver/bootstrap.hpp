// The ranks of a run, which meet through files in DRIVER_FOLDER as NCCL's do through its bootstrap sockets.
#pragma once

#include <atomic>
#include <filesystem>
#include <functional>
#include <map>
#include <string>
#include <vector>

#include "tests/nccl/driver/fake_nccl.hpp"

namespace allsum::driver {

// What a progress thread does when nothing has moved. NCCL's spins, but here ranks outnumber cores.
void idle();
// Idles until `condition` holds, for two minutes at most.
void wait_for(const char* what, const std::function<bool()>& condition);

class FileBootstrap {
 public:
  FileBootstrap();
  // For a part of the ranks.
  FileBootstrap(const std::string& name, size_t rank, size_t size);

  size_t rank() const { return rank_; }
  size_t size() const { return size_; }
  std::vector<Handle> all_gather(const Handle& mine, const std::atomic<bool>* is_aborted = nullptr);
  void barrier() { all_gather({}); }
  // Whoever runs the ranks signals to them by making a file in the folder.
  bool has_file(const std::string& name) const { return std::filesystem::exists(folder_ / name); }
  void wait_for_file(const std::string& name) const;

 private:
  std::filesystem::path folder_;
  std::string name_;
  size_t rank_ = 0;
  size_t size_ = 1;
  int round_ = 0;
};

using Arguments = std::vector<size_t>;
inline std::map<std::string, void (*)(FileBootstrap&, const Arguments&)> scenarios;

// Defines what `PROGRAM NAME [NUMBER...]` runs. The body sees `world`, and the numbers as `arguments`.
#define DRIVER_SCENARIO(name) DRIVER_SCENARIO_AT(name, __LINE__)
#define DRIVER_SCENARIO_AT(name, line) DRIVER_SCENARIO_NUMBERED(name, line)
#define DRIVER_SCENARIO_NUMBERED(name, number)                                    \
  void scenario_##number(FileBootstrap&, const Arguments&);                       \
  const bool kListed##number = scenarios.emplace(name, scenario_##number).second; \
  void scenario_##number([[maybe_unused]] FileBootstrap& world, [[maybe_unused]] const Arguments& arguments)

}  // namespace allsum::driver
