#pragma once

#include <cstdint>

namespace allsum {

constexpr uint64_t divide_up(uint64_t value, uint64_t by) { return (value + by - 1) / by; }

}  // namespace allsum
