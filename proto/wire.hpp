// The number formats in which a call's values cross the network. docs/api.md defines their rounding.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <string_view>

#include "common/base/divide_up.hpp"
#include "proto/types.hpp"

namespace allsum::proto {

enum class Wire : uint8_t { kExact, kFp16, kBf16, kInt8 };

inline constexpr std::array<std::string_view, 4> kWireNames = {"exact", "fp16", "bf16", "int8"};

constexpr bool is_valid(Wire wire) { return static_cast<size_t>(wire) < kWireNames.size(); }
constexpr std::string_view name_of(Wire wire) { return kWireNames[static_cast<size_t>(wire)]; }

// A group on the int8 wire is a bf16 scale, then one signed code for each value.
inline constexpr size_t kInt8GroupElements = 32;
inline constexpr size_t kInt8ScaleBytes = 2;
inline constexpr size_t kInt8GroupBytes = kInt8ScaleBytes + kInt8GroupElements;
inline constexpr int kInt8LargestCode = 127;

// Whether `wire` can carry such a call. A narrow one is for gradients, which are sums or averages of floats.
constexpr bool carries(Wire wire, Kind kind, Dtype dtype, Op op) {
  const bool is_half = dtype == Dtype::kFloat16 || dtype == Dtype::kBfloat16;
  const bool narrows = dtype == Dtype::kFloat32 || (is_half && wire == Wire::kInt8);
  return wire == Wire::kExact || (narrows && reduces(kind) && (op == Op::kSum || op == Op::kAvg));
}

// How the values of a buffer lie in a payload: in groups, which are never cut. Zeros are all zero bits in
// every format. common/reduce has the arithmetic.
struct WireFormat {
  Wire wire = Wire::kExact;
  Dtype dtype = Dtype::kInt8;  // the buffer's

  constexpr bool is_exact() const { return wire == Wire::kExact; }
  // Where a group is one value, its type.
  constexpr Dtype element() const {
    return is_exact() ? dtype : wire == Wire::kFp16 ? Dtype::kFloat16 : Dtype::kBfloat16;
  }
  constexpr size_t group_elements() const { return wire == Wire::kInt8 ? kInt8GroupElements : 1; }
  constexpr size_t group_bytes() const { return wire == Wire::kInt8 ? kInt8GroupBytes : size_of(element()); }

  // The last group is filled up with zeros.
  constexpr uint64_t groups_for(uint64_t elements) const { return divide_up(elements, group_elements()); }
  constexpr uint64_t bytes_for(uint64_t elements) const { return groups_for(elements) * group_bytes(); }
  constexpr size_t groups_in(size_t bytes) const { return bytes / group_bytes(); }
  constexpr size_t elements_in(size_t bytes) const { return groups_in(bytes) * group_elements(); }
};

}  // namespace allsum::proto
