// Which wire a call takes. liballsum and liballsum-cuda both choose it for the user's whole call, before that
// is cut up.
#pragma once

#include <allsum/allsum.h>

#include <optional>
#include <stdexcept>

#include "common/base/text.hpp"
#include "proto/wire.hpp"

namespace allsum::client {

// Smaller calls are mostly losses and norms, and their time is a round trip's on any wire.
inline constexpr uint64_t kLeastNarrowedBytes = 64 << 10;

// The two parts of what allsum_op_on_wire() gives.
struct OpOnWire {
  static constexpr int kOpBits = 8;

  proto::Op op;
  std::optional<proto::Wire> wire;

  // Empty if C has passed some other number.
  static std::optional<OpOnWire> of(int number) {
    const auto op = static_cast<unsigned>(number) % (1U << kOpBits);
    const auto wire = static_cast<unsigned>(number) >> kOpBits;
    if (op >= proto::kOpNames.size() || wire > proto::kWireNames.size()) return std::nullopt;
    return OpOnWire{static_cast<proto::Op>(op),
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
  if (!asked.wire) {
    const uint64_t parts = kind == proto::Kind::kReduceScatter ? static_cast<uint64_t>(world_size) : 1;
    const bool is_large = count * size_of(dtype) * parts >= kLeastNarrowedBytes;
    return is_large && carries(usual, kind, dtype, asked.op) ? usual : proto::Wire::kExact;
  }
  const proto::WireFormat format{*asked.wire, dtype};
  if (format.group_elements() == 1 && format.element() == dtype) return proto::Wire::kExact;
  if (carries(*asked.wire, kind, dtype, asked.op)) return *asked.wire;
  throw std::invalid_argument(
      cat(name_of(kind), ": the ", name_of(*asked.wire), " wire is for sums and averages of ",
          asked.wire == proto::Wire::kInt8 ? "float32, bfloat16 or float16" : "float32", ", and this is the ",
          name_of(asked.op), " of ", name_of(dtype)));
}

}  // namespace allsum::client
