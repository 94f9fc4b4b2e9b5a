#pragma once

#include <unistd.h>

#include <cerrno>
#include <cstdint>
#include <system_error>

namespace allsum {

// Bits from the kernel's generator, which are fit for secrets. Throws std::system_error.
template <class T>
T random_value() {
  static_assert(sizeof(T) <= 256, "getentropy gives no more at once");
  T value{};
  if (getentropy(&value, sizeof value) != 0) {
    throw std::system_error(errno, std::generic_category(), "cannot get random bytes");
  }
  return value;
}

inline uint64_t random_id() { return random_value<uint64_t>() | 1; }  // never 0

}  // namespace allsum
