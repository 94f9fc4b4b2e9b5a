#include "proto/checksum.hpp"

#include <xxhash.h>

namespace allsum::proto {

uint32_t checksum_with_avx2(const void* data, size_t size);
uint32_t checksum_with_avx512(const void* data, size_t size);

uint32_t checksum(const void* data, size_t size) {
#if defined(__x86_64__)
  if (__builtin_cpu_supports("avx512f")) return checksum_with_avx512(data, size);
  if (__builtin_cpu_supports("avx2")) return checksum_with_avx2(data, size);
#endif
  return static_cast<uint32_t>(XXH3_64bits(data, size));
}

uint64_t digest(std::string_view text) { return XXH3_64bits(text.data(), text.size()); }

}  // namespace allsum::proto
