#pragma once

#include <chrono>

#include "common/base/time.hpp"

namespace allsum::net {

inline Time now() { return std::chrono::steady_clock::now().time_since_epoch(); }

}  // namespace allsum::net
