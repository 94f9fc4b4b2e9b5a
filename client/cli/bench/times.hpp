#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <filesystem>
#include <fstream>
#include <map>
#include <string>

#include "client/cli/command.hpp"

namespace allsum::cli {

inline double seconds_since(Clock::time_point start) { return Seconds(Clock::now() - start).count(); }

// A histogram with logarithmic bins, so memory stays bounded. Percentiles are accurate to 0.1%.
class DurationHistogram {
 public:
  void add(double seconds) {
    Bin& bin = bins_[std::lround(std::log(std::max(seconds, 1e-9)) * 1000)];
    ++bin.count;
    bin.longest = std::max(bin.longest, seconds);
    ++count_;
    sum_ += seconds;
  }

  uint64_t count() const { return count_; }
  double mean() const { return sum_ / static_cast<double>(count_); }

  // The shortest time that `percent` of them do not exceed.
  double percentile(uint64_t percent) const {
    uint64_t seen = 0;
    for (const auto& [key, bin] : bins_) {
      seen += bin.count;
      if (seen * 100 >= count_ * percent) return bin.longest;
    }
    return 0;
  }

 private:
  struct Bin {
    uint64_t count = 0;
    double longest = 0;
  };
  std::map<long, Bin> bins_;
  uint64_t count_ = 0;
  double sum_ = 0;
};

// Measures the CPU load of this process's threads, from its construction on.
class ThreadLoad {
 public:
  // For the busiest thread, the share of the time in which it ran or waited for a core.
  double busiest_share() const {
    double most = 0;
    for (const auto& [thread, seconds] : runnable_seconds()) {
      if (before_.contains(thread)) most = std::max(most, seconds - before_.at(thread));
    }
    return std::min(most / seconds_since(start_), 1.0);
  }

 private:
  static std::map<std::string, double> runnable_seconds() {
    std::map<std::string, double> seconds;
    std::error_code no_proc;
    for (const auto& thread : std::filesystem::directory_iterator("/proc/self/task", no_proc)) {
      double running = 0, waiting = 0;
      if (std::ifstream(thread.path() / "schedstat") >> running >> waiting)
        seconds[thread.path()] = (running + waiting) / 1e9;
    }
    return seconds;
  }

  std::map<std::string, double> before_ = runnable_seconds();
  Clock::time_point start_ = Clock::now();
};

}  // namespace allsum::cli
