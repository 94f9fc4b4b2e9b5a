#include "common/config/machine.hpp"

#include <sched.h>
#include <sys/resource.h>
#include <unistd.h>

#include <algorithm>
#include <fstream>
#include <string>
#include <vector>

namespace allsum::config {
namespace {

namespace fs = std::filesystem;

// The folders of our cgroup and its ancestors, in cgroup v2 and in v1's `controller`. Each may set a limit.
std::vector<fs::path> cgroups(const fs::path& root, const std::string& controller) {
  std::vector<fs::path> folders;
  std::ifstream list(root / "proc/self/cgroup");
  for (std::string number, names, path;
       std::getline(list, number, ':') && std::getline(list, names, ':') && std::getline(list, path);) {
    if (!names.empty() && ("," + names + ",").find("," + controller + ",") == std::string::npos) continue;
    folders.push_back(root / "sys/fs/cgroup" / (names.empty() ? "" : controller));
    for (const fs::path& part : fs::path(path).relative_path()) folders.push_back(folders.back() / part);
  }
  return folders;
}

// The number at `position` in a file; 0 where there is none, as with "max" and -1 for no limit.
uint64_t number_in(const fs::path& path, int position = 0) {
  std::ifstream file(path);
  file.imbue(std::locale::classic());
  int64_t number = 0;
  for (int i = 0; i <= position; ++i) file >> number;
  return file && number > 0 ? static_cast<uint64_t>(number) : 0;
}

}  // namespace

size_t usable_cpus(const fs::path& root) { return share_of_cpus(1, root); }

size_t cpus_beside_workers() { return std::clamp<size_t>(usable_cpus() / 4, 1, 16); }

size_t share_of_cpus(size_t ranks, const fs::path& root) {
  auto cpus = static_cast<uint64_t>(sysconf(_SC_NPROCESSORS_ONLN));
  const auto limit_to = [&cpus](uint64_t quota, uint64_t period) {
    if (quota > 0 && period > 0) cpus = std::min(cpus, (quota + period - 1) / period);
  };
  for (const fs::path& folder : cgroups(root, "cpu")) {
    limit_to(number_in(folder / "cpu.max"), number_in(folder / "cpu.max", 1));
    limit_to(number_in(folder / "cpu.cfs_quota_us"), number_in(folder / "cpu.cfs_period_us"));
  }
  cpus = std::max<uint64_t>(cpus / ranks, 1);
  cpu_set_t allowed;
  return sched_getaffinity(0, sizeof allowed, &allowed) == 0 ? std::min<uint64_t>(cpus, CPU_COUNT(&allowed))
                                                             : cpus;
}

uint64_t usable_memory(const fs::path& root) {
  auto bytes = static_cast<uint64_t>(sysconf(_SC_PHYS_PAGES) * sysconf(_SC_PAGESIZE));
  for (const fs::path& folder : cgroups(root, "memory")) {
    for (const char* file : {"memory.max", "memory.limit_in_bytes"}) {
      if (const uint64_t limit = number_in(folder / file); limit > 0) bytes = std::min(bytes, limit);
    }
  }
  return bytes;
}

size_t descriptor_limit() {
  rlimit limit{};
  getrlimit(RLIMIT_NOFILE, &limit);
  return limit.rlim_cur;
}

size_t raise_descriptor_limit() {
  rlimit limit{};
  getrlimit(RLIMIT_NOFILE, &limit);
  limit.rlim_cur = std::max(limit.rlim_cur, std::min<rlim_t>(limit.rlim_max, 1 << 20));
  setrlimit(RLIMIT_NOFILE, &limit);
  return descriptor_limit();
}

}  // namespace allsum::config
