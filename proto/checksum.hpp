#pragma once

#include <cstddef>
#include <cstdint>

namespace allsum::proto {

// The low half of XXH3's 64-bit hash. TCP's own 16 bits miss too much, and do not cover a card's memory.
uint32_t checksum(const void* data, size_t size);

}  // namespace allsum::proto
