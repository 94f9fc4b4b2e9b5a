// How each element type gets into a vector of accumulators and back.
//
// `Isa` names an xsimd architecture as Arch and supplies what xsimd has no portable form of:
//   load_codes(at, Stored{}), store_codes(at, codes, Stored{})   8 or 16 bits in memory, 32 in a vector
//   load_codes(at, int8_t{})                                     the same with the sign extended
//   largest(integers)                                            of a vector's, none being negative
//   load_fp16(at), store_fp16(at, floats)                        if the processor converts fp16
#pragma once

#include <bit>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <type_traits>
#include <xsimd/xsimd.hpp>

#include "common/reduce/minifloat.hpp"

// With a sanitizer's checks in every inlined copy, each file would take minutes to compile.
#ifdef ALLSUM_SANITIZED
#define ALLSUM_INLINE_CALLEES
#else
#define ALLSUM_INLINE_CALLEES [[gnu::flatten]]
#endif

namespace allsum::reduce::vector {

// Accumulators that wait in memory take at most this much, which fits the L1 cache.
inline constexpr size_t kTileBytes = 16384;

// xsimd 8.1's own division on NEON multiplies by an estimate of the reciprocal.
template <class Batch>
Batch quotient(Batch dividend, Batch divisor) {
  return dividend.data / divisor.data;
}

template <class Isa, class T>
struct Plain {
  using Batch = xsimd::batch<T, typename Isa::Arch>;
  static constexpr size_t kBytes = sizeof(Batch);

  // xsimd's unaligned loads take a T*, which would promise the alignment of T.
  static Batch load(const std::byte* at) {
    typename Batch::register_type bits;
    std::memcpy(&bits, at, kBytes);
    return bits;
  }
  static void store(std::byte* at, Batch values) { std::memcpy(at, &values.data, kBytes); }
};

template <class Isa, class Layout>
struct Narrow {
  using Batch = xsimd::batch<float, typename Isa::Arch>;
  using Stored = typename Layout::Stored;
  static constexpr size_t kBytes = Batch::size * sizeof(Stored);

  static Batch load(const std::byte* at) {
    if constexpr (kInHardware) {
      return Isa::load_fp16(at);
    } else {
      return decode(Isa::load_codes(at, Stored{}));
    }
  }

  static void store(std::byte* at, Batch values) {
    if constexpr (kInHardware) {
      Isa::store_fp16(at, values);
    } else {
      Isa::store_codes(at, encode(values), Stored{});
    }
  }

 private:
  using Bits = xsimd::batch<int32_t, typename Isa::Arch>;
  static constexpr bool kInHardware = std::is_same_v<Layout, Fp16> && Isa::kConvertsFp16;
  static constexpr bool kHasFp32Range = Layout::kRebias == 0;
  static constexpr int32_t kToTop = 32 - Layout::kWidth;

  static Batch as_floats(Bits bits) { return std::bit_cast<Batch>(bits); }
  static Bits as_bits(Batch values) { return std::bit_cast<Bits>(values); }

  static Batch decode(Bits code) {
    if constexpr (kHasFp32Range) return as_floats(code << kToTop);
    const Bits magnitude = code & Bits(Layout::kMagnitude);
    const Bits rebiased = (magnitude << Layout::kDroppedBits) + Bits(Layout::kRebias);
    const Batch as_normal = as_floats(
        xsimd::select(magnitude > Bits(Layout::kOverflow - 1), rebiased | Bits(kFp32Infinity), rebiased));
    // This takes away the leading one that a subnormal lacks, and is the lower of the two only for a
    // subnormal. No operand is subnormal in fp32, which many processors would be slow at.
    const Batch as_subnormal = as_normal + as_normal - as_floats(Bits(Layout::kSmallestNormal));
    return xsimd::min(as_normal, as_subnormal) | as_floats((code ^ magnitude) << kToTop);
  }

  static Bits encode(Batch values) {
    const Bits unsigned_bits = as_bits(values) & Bits(kFp32Magnitude);
    const auto is_nan = unsigned_bits > Bits(kFp32Infinity);
    const Bits magnitude = xsimd::select(is_nan, Bits(0), unsigned_bits);  // rounding a NaN could overflow
    const Bits odd = (magnitude >> Layout::kDroppedBits) & Bits(1);
    Bits code = (magnitude + Bits(Layout::kBelowHalf - Layout::kRebias) + odd) >> Layout::kDroppedBits;
    if constexpr (!kHasFp32Range) {
      const Bits rounder(Layout::kSubnormalRounder);
      const Bits subnormal = as_bits(as_floats(magnitude) + as_floats(rounder)) - rounder;
      code = xsimd::select(magnitude < Bits(Layout::kSmallestNormal), subnormal,
                           xsimd::min(code, Bits(Layout::kOverflow)));
    }
    code = xsimd::select(is_nan, Bits(Layout::kNan), code);
    return code | ((as_bits(values) >> kToTop) & Bits(Layout::kSign));
  }
};

}  // namespace allsum::reduce::vector
