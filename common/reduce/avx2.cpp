// AVX2 with F16C.
#include <immintrin.h>

#include "common/reduce/vector_kernels.hpp"

namespace allsum::reduce {
namespace {

struct Avx2 {
  using Arch = xsimd::avx2;
  static constexpr bool kConvertsFp16 = true;

  static __m128i load_half(const std::byte* at) {
    return _mm_loadu_si128(reinterpret_cast<const __m128i_u*>(at));
  }
  static void store_half(std::byte* at, __m128i bits) {
    _mm_storeu_si128(reinterpret_cast<__m128i_u*>(at), bits);
  }
  static __m128i to_words(__m256i codes) {
    return _mm_packus_epi32(_mm256_castsi256_si128(codes), _mm256_extracti128_si256(codes, 1));
  }

  static __m256i load_codes(const std::byte* at, uint16_t) { return _mm256_cvtepu16_epi32(load_half(at)); }
  static __m256i load_codes(const std::byte* at, uint8_t) { return _mm256_cvtepu8_epi32(_mm_loadu_si64(at)); }
  static __m256i load_codes(const std::byte* at, int8_t) { return _mm256_cvtepi8_epi32(_mm_loadu_si64(at)); }
  static __m256 load_fp16(const std::byte* at) { return _mm256_cvtph_ps(load_half(at)); }

  static void store_codes(std::byte* at, __m256i codes, uint16_t) { store_half(at, to_words(codes)); }
  static void store_codes(std::byte* at, __m256i codes, uint8_t) {
    const __m128i words = to_words(codes);
    _mm_storeu_si64(at, _mm_packus_epi16(words, words));
  }
  static void store_fp16(std::byte* at, __m256 values) {
    store_half(at, _mm256_cvtps_ph(values, _MM_FROUND_TO_NEAREST_INT));
  }

  static int32_t largest(__m256i integers) {
    const __m128i four =
        _mm_max_epi32(_mm256_castsi256_si128(integers), _mm256_extracti128_si256(integers, 1));
    const __m128i two = _mm_max_epi32(four, _mm_srli_si128(four, 8));
    return _mm_cvtsi128_si32(_mm_max_epi32(two, _mm_srli_si128(two, 4)));
  }
};

}  // namespace

constinit const Kernels kAvx2 = vector::KernelsFor<Avx2>::named("avx2");

}  // namespace allsum::reduce
