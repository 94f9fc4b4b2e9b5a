#pragma once

#include <atomic>
#include <cstdint>

#include "common/base/time.hpp"

namespace allsum::host {

// In shared memory, as zero bytes at first: wakes one thread from any process. It costs a system call only if
// that thread sleeps.
class Bell {
 public:
  void ring();
  // Returns at once if it has been rung since the last wait. `limit` is under a second.
  void wait(Duration limit);

 private:
  enum State : uint32_t { kQuiet, kRung, kSleeping };
  std::atomic<State> state_;
};

}  // namespace allsum::host
