// AVX-512 F, CD, DQ, BW and VL.
#include <immintrin.h>

#include "common/reduce/vector_kernels.hpp"

namespace allsum::reduce {
namespace {

struct Avx512 {
  using Arch = xsimd::avx512bw;
  static constexpr bool kConvertsFp16 = true;

  static __m512i load_codes(const std::byte* at, uint16_t) { return _mm512_cvtepu16_epi32(load_half(at)); }
  static __m512i load_codes(const std::byte* at, uint8_t) {
    return _mm512_cvtepu8_epi32(_mm_loadu_si128(reinterpret_cast<const __m128i_u*>(at)));
  }
  static __m512i load_codes(const std::byte* at, int8_t) {
    return _mm512_cvtepi8_epi32(_mm_loadu_si128(reinterpret_cast<const __m128i_u*>(at)));
  }
  static __m512 load_fp16(const std::byte* at) { return _mm512_cvtph_ps(load_half(at)); }

  static void store_codes(std::byte* at, __m512i codes, uint16_t) {
    store_half(at, _mm512_cvtepi32_epi16(codes));
  }
  static void store_codes(std::byte* at, __m512i codes, uint8_t) {
    _mm_storeu_si128(reinterpret_cast<__m128i_u*>(at), _mm512_cvtepi32_epi8(codes));
  }
  static void store_fp16(std::byte* at, __m512 values) {
    store_half(at, _mm512_cvtps_ph(values, _MM_FROUND_TO_NEAREST_INT));
  }

  static int32_t largest(__m512i integers) { return _mm512_reduce_max_epi32(integers); }

  static __m256i load_half(const std::byte* at) {
    return _mm256_loadu_si256(reinterpret_cast<const __m256i_u*>(at));
  }
  static void store_half(std::byte* at, __m256i bits) {
    _mm256_storeu_si256(reinterpret_cast<__m256i_u*>(at), bits);
  }
};

}  // namespace

constinit const Kernels kAvx512 = vector::KernelsFor<Avx512>::named("avx512");

}  // namespace allsum::reduce
