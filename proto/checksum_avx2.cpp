// xxHash picks its instructions when it is compiled, and is three times as fast with AVX2 as with SSE2.
#include <xxhash.h>

#include <cstdint>

namespace allsum::proto {

uint32_t checksum_with_avx2(const void* data, size_t size) {
  return static_cast<uint32_t>(XXH3_64bits(data, size));
}

}  // namespace allsum::proto
