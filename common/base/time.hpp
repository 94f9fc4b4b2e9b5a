// The state machines read no clock: they are told the time, counted from any origin.
#pragma once

#include <algorithm>
#include <chrono>

namespace allsum {

using Duration = std::chrono::nanoseconds;
using Time = Duration;

// Time during which this process was running. After a SIGSTOP or a paused VM its peers' messages are
// still unread, and it must not take them for silent.
class AwakeTime {
 public:
  // To be called at least every 100 ms while anything depends on it.
  Time at(Time real) {
    awake_ += std::clamp<Duration>(real - last_real_, Duration::zero(), std::chrono::milliseconds(250));
    last_real_ = real;
    return awake_;
  }

 private:
  Time last_real_{};
  Time awake_{};
};

}  // namespace allsum
