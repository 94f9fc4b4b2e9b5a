#pragma once

#include <chrono>

#include "proto/time.hpp"

namespace allsum::net {

inline proto::Time now() { return std::chrono::steady_clock::now().time_since_epoch(); }

}  // namespace allsum::net
