#pragma once

#include <algorithm>

#include "common/base/time.hpp"

namespace allsum::client {

// When a trial that gained nothing may be made again.
struct Backoff {
  void extend(Time now, Duration first, Duration longest) {
    delay = std::clamp(2 * delay, first, longest);
    until = now + delay;
  }

  Time until{};
  Duration delay{};
};

}  // namespace allsum::client
