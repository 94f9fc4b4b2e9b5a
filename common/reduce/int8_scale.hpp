// The scale of a group on the int8 wire, which is the value of the code 1.
#pragma once

#include <cstdint>

#include "common/reduce/minifloat.hpp"
#include "proto/wire.hpp"

namespace allsum::reduce {

// From the bits of the group's largest magnitude to those of its scale, both as fp32. A scale is a bf16, to
// have fp32's range and so that a code times it is exact. It is rounded up, so that no code is past 127, and
// is not subnormal, so that its reciprocal is finite.
// `Owner` is a type of the including file's own, for the reason in vector_kernels.hpp.
template <class Owner>
int32_t int8_scale(int32_t largest) {
  constexpr int32_t kDropped = (1 << Bf16::kDroppedBits) - 1;
  if (largest == 0) return 0;
  if (largest >= kFp32Infinity) return kFp32Infinity;
  const int32_t step =
      __builtin_bit_cast(int32_t, __builtin_bit_cast(float, largest) / proto::kInt8LargestCode);
  return step < Bf16::kSmallestNormal ? Bf16::kSmallestNormal : (step + kDropped) & ~kDropped;
}

}  // namespace allsum::reduce
