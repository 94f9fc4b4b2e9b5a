// xxHash picks its instructions when it is compiled, so this file is compiled for AVX2, which is three times
// as fast as SSE2, and again for AVX-512.
#include <xxhash.h>

#include <cstdint>

namespace allsum::proto {

#if defined(__AVX512F__)
uint32_t checksum_with_avx512(const void* data, size_t size) {
#else
uint32_t checksum_with_avx2(const void* data, size_t size) {
#endif
  return static_cast<uint32_t>(XXH3_64bits(data, size));
}

}  // namespace allsum::proto
