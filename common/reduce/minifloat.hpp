// The bit layouts of the floating-point types narrower than fp32, as constants for converting to and from it.
#pragma once

#include <cstdint>

namespace allsum::reduce {

inline constexpr int32_t kFp32MantissaBits = 23;
inline constexpr int32_t kFp32Bias = 127;
inline constexpr int32_t kFp32Magnitude = 0x7fffffff;
inline constexpr int32_t kFp32Infinity = 0x7f800000;

template <class Storage, int32_t kMantissaBits, bool kHasInfinity>
struct Minifloat {
  using Stored = Storage;
  static constexpr int32_t kWidth = 8 * sizeof(Stored);
  static constexpr int32_t kBias = (1 << (kWidth - kMantissaBits - 2)) - 1;
  static constexpr int32_t kDroppedBits = kFp32MantissaBits - kMantissaBits;

  // In the narrow type's bits.
  static constexpr int32_t kSign = 1 << (kWidth - 1);
  static constexpr int32_t kMagnitude = kSign - 1;
  static constexpr int32_t kNan = kMagnitude;
  static constexpr int32_t kOverflow = kHasInfinity ? kSign - (1 << kMantissaBits) : kNan;

  // In fp32's bits.
  static constexpr int32_t kRebias = (kFp32Bias - kBias) << kFp32MantissaBits;
  static constexpr int32_t kSmallestNormal = kRebias + (1 << kFp32MantissaBits);
  // Adding this and the lowest bit that is kept carries exactly when rounding to nearest even goes up.
  static constexpr int32_t kBelowHalf = (1 << (kDroppedBits - 1)) - 1;
  // A power of two whose last bit is worth one subnormal step, so adding it makes the processor round.
  static constexpr int32_t kSubnormalRounder = kSmallestNormal + (kDroppedBits << kFp32MantissaBits);
};

using Fp16 = Minifloat<uint16_t, 10, true>;
using Bf16 = Minifloat<uint16_t, 7, true>;
using E4M3 = Minifloat<uint8_t, 3, false>;
using E5M2 = Minifloat<uint8_t, 2, true>;

}  // namespace allsum::reduce
