#pragma once

#include <algorithm>
#include <chrono>
#include <cmath>
#include <cstdint>
#include <map>

namespace allsum::cli {

using Clock = std::chrono::steady_clock;

inline double seconds_since(Clock::time_point start) {
  return std::chrono::duration<double>(Clock::now() - start).count();
}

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

}  // namespace allsum::cli
