// Which wire a call takes. liballsum and liballsum-cuda both choose it for the user's whole call, before that
// is cut up.
#pragma once

#include <allsum/allsum.h>

#include <optional>
#include <stdexcept>

#include "common/base/text.hpp"
#include "common/config/settings.hpp"
#include "proto/wire.hpp"

namespace allsum::client {

// Smaller calls are mostly losses and norms, and their time is a round trip's on any wire.
inline constexpr uint64_t kLeastNarrowedBytes = 64 << 10;

// The communicator's wire.
inline proto::Wire read_wire(const allsum_options& options) {
  const auto& setting = config::kSettings.wire;
  if (options.wire == nullptr) return setting.read();
  return static_cast<proto::Wire>(setting.parse("options.wire", options.wire));
}

// The two parts of what allsum_op_on_wire() gives.
struct OpOnWire {
  static constexpr int kOpBits = 8;

  proto::Op op;
  std::optional<proto::Wire> wire;

  // Throws std::invalid_argument, since C may pass any number.
  static OpOnWire of(int number) {
    const int op = number < 0 ? number : number % (1 << kOpBits);
    const int wire = number >> kOpBits;
    if (op < 0 || op >= std::ssize(proto::kOpNames))
      throw std::invalid_argument(cat(op, " is no allsum_op: not sum, prod, max, min or avg"));
    if (wire > std::ssize(proto::kWireNames)) throw std::invalid_argument(cat(wire, " is no allsum_wire"));
    return {static_cast<proto::Op>(op),
            wire == 0 ? std::nullopt : std::optional(static_cast<proto::Wire>(wire - 1))};
  }
};

inline allsum_op op_on_wire(proto::Op op, proto::Wire wire) {
  static_assert(ALLSUM_ON_EXACT == 1 + static_cast<int>(proto::Wire::kExact) &&
                ALLSUM_ON_FP16 == 1 + static_cast<int>(proto::Wire::kFp16) &&
                ALLSUM_ON_BF16 == 1 + static_cast<int>(proto::Wire::kBf16) &&
                ALLSUM_ON_INT8 == 1 + static_cast<int>(proto::Wire::kInt8));
  return allsum_op_on_wire(static_cast<allsum_op>(op), static_cast<allsum_wire>(1 + static_cast<int>(wire)));
}

// `usual` is the communicator's wire. Throws std::invalid_argument if the call names one that cannot carry
// it.
inline proto::Wire choose_wire(proto::Wire usual, proto::Kind kind, proto::Dtype dtype, OpOnWire asked,
                               uint64_t count, int world_size) {
  const proto::Wire wire = asked.wire.value_or(usual);
  if (!carries(wire, kind, dtype, asked.op)) {
    const bool is_own_type = wire != proto::Wire::kInt8 && proto::WireFormat{wire, dtype}.element() == dtype;
    if (!asked.wire || is_own_type) return proto::Wire::kExact;
    throw std::invalid_argument(cat(name_of(kind), ": the ", name_of(wire),
                                    " wire is for sums and averages of ",
                                    wire == proto::Wire::kInt8 ? "float32, bfloat16 or float16" : "float32",
                                    ", and this is the ", name_of(asked.op), " of ", name_of(dtype)));
  }
  const uint64_t parts = kind == proto::Kind::kReduceScatter ? static_cast<uint64_t>(world_size) : 1;
  const bool is_small = !asked.wire && count * size_of(dtype) * parts < kLeastNarrowedBytes;
  return is_small || world_size == 1 ? proto::Wire::kExact : wire;
}

}  // namespace allsum::client
