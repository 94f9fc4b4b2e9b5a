#pragma once

#include <algorithm>
#include <span>

namespace allsum {

// Unoptimised, GCC's std::ranges::copy moves a byte at a time, and a sanitizer checks each.
inline void copy_bytes(std::span<const std::byte> from, std::byte* to) {
  std::copy(from.begin(), from.end(), to);
}

}  // namespace allsum
