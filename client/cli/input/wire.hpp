// The wire that a user names, and the calls that then take it.
#pragma once

#include <cstdint>
#include <string_view>

#include "common/config/settings.hpp"
#include "proto/wire.hpp"

namespace allsum::cli {

inline constexpr uint64_t kLeastBytesOnNarrowWire = 64 << 10;

// Takes what ALLSUM_WIRE takes.
inline proto::Wire parse_wire(std::string_view name, std::string_view text) {
  return static_cast<proto::Wire>(config::kSettings.wire.parse(name, text));
}

// The wire of a sum or an average with `bytes` of input, where ALLSUM_WIRE is `named`. This repeats the
// library's rule on purpose: sharing it would hide from the benchmark a call that is wrongly narrowed.
constexpr proto::Wire wire_of_sum(proto::Wire named, proto::Dtype dtype, double bytes) {
  const bool is_half = dtype == proto::Dtype::kFloat16 || dtype == proto::Dtype::kBfloat16;
  const bool narrows = dtype == proto::Dtype::kFloat32 || (is_half && named == proto::Wire::kInt8);
  return narrows && bytes >= kLeastBytesOnNarrowWire ? named : proto::Wire::kExact;
}

}  // namespace allsum::cli
