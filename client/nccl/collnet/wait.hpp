#pragma once

#include <thread>

#include "client/nccl/settings.hpp"

namespace allsum::nccl {

// Polls. False if `condition` still does not hold at `limit` after `start`.
template <class Condition>
bool wait_until(Clock::time_point start, Seconds limit, const Condition& condition,
                Duration pause = std::chrono::milliseconds(2)) {
  while (!condition()) {
    if (Clock::now() - start > limit) return false;
    std::this_thread::sleep_for(pause);
  }
  return true;
}

}  // namespace allsum::nccl
