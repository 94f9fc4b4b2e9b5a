#pragma once

#include <cstddef>
#include <cstdint>
#include <string_view>

namespace allsum::proto {

// The low half of XXH3's 64-bit hash. TCP's 16 bits miss too much, and do not cover a network card's memory.
uint32_t checksum(const void* data, size_t size);

// XXH3's whole hash, for a name that must be the same in every process.
uint64_t digest(std::string_view text);

}  // namespace allsum::proto
