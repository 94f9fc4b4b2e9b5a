#pragma once

#include <algorithm>
#include <chrono>
#include <thread>

#include "common/base/time.hpp"

namespace allsum::cuda {

// Paces a polling loop. Each sleep is a fraction of the time already waited, so it adds little latency.
class PollBackoff {
 public:
  void restart() { since_ = Clock::now(); }
  Seconds waited() const { return Clock::now() - since_; }
  Seconds interval() const { return std::clamp(waited() / 8, Seconds(10e-6), Seconds(250e-6)); }
  void sleep() const { std::this_thread::sleep_for(interval()); }

 private:
  using Clock = std::chrono::steady_clock;
  Clock::time_point since_ = Clock::now();
};

}  // namespace allsum::cuda
