// The state machines read no clock. Their callers pass them the time, counted from any origin.
#pragma once

#include <algorithm>
#include <chrono>
#include <cstdint>

namespace allsum {

using Duration = std::chrono::nanoseconds;
using Time = Duration;
using Seconds = std::chrono::duration<double>;

// Only for what users are shown of several machines.
inline uint64_t wall_clock_us() {
  return std::chrono::system_clock::now().time_since_epoch() / std::chrono::microseconds(1);
}

// A clock that counts only the time in which this process was running. After a SIGSTOP or a paused VM, its
// peers' messages are still unread, and the peers must not be judged silent for that.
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
