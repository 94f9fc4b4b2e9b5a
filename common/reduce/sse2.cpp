// SSE2, which every x86-64 processor has.
#include <emmintrin.h>

#include "common/reduce/vector_kernels.hpp"

namespace allsum::reduce {
namespace {

struct Sse2 {
  using Arch = xsimd::sse2;
  static constexpr bool kConvertsFp16 = false;

  static __m128i load_codes(const std::byte* at, uint16_t) {
    return _mm_unpacklo_epi16(_mm_loadu_si64(at), _mm_setzero_si128());
  }
  static __m128i load_codes(const std::byte* at, uint8_t) {
    int32_t codes = 0;
    std::memcpy(&codes, at, sizeof(codes));
    const __m128i zero = _mm_setzero_si128();
    return _mm_unpacklo_epi16(_mm_unpacklo_epi8(_mm_cvtsi32_si128(codes), zero), zero);
  }
  static __m128i load_codes(const std::byte* at, int8_t) {
    return _mm_srai_epi32(_mm_slli_epi32(load_codes(at, uint8_t{}), 24), 24);
  }

  static void store_codes(std::byte* at, __m128i codes, uint16_t) {
    // The only pack from 32 bits saturates as signed, so the codes are made signed first.
    const __m128i extended = _mm_srai_epi32(_mm_slli_epi32(codes, 16), 16);
    _mm_storeu_si64(at, _mm_packs_epi32(extended, extended));
  }
  static void store_codes(std::byte* at, __m128i codes, uint8_t) {
    const __m128i words = _mm_packs_epi32(codes, codes);
    const int32_t packed = _mm_cvtsi128_si32(_mm_packus_epi16(words, words));
    std::memcpy(at, &packed, sizeof(packed));
  }

  static int32_t largest(__m128i integers) {
    using Integers = xsimd::batch<int32_t, Arch>;
    const Integers two = xsimd::max(Integers(integers), Integers(_mm_srli_si128(integers, 8)));
    return _mm_cvtsi128_si32(xsimd::max(two, Integers(_mm_srli_si128(two, 4))));
  }
};

}  // namespace

constinit const Kernels kSse2 = vector::KernelsFor<Sse2>::named("sse2");

}  // namespace allsum::reduce
