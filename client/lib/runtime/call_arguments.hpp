#pragma once

#include <stdexcept>

#include "client/lib/boundary.hpp"
#include "client/lib/core/settings.hpp"
#include "proto/chunk.hpp"

namespace allsum::client {

// A collective as the user gave it. Types and operators are plain numbers, since C may pass any.
struct CallArguments {
  proto::Kind kind;
  const void* in = nullptr;
  void* out = nullptr;
  size_t count = 0;
  int dtype = ALLSUM_UINT8;
  int op = ALLSUM_SUM;
  int root = 0;
};

// Throws std::invalid_argument, naming the argument.
inline proto::Call to_call(const CallArguments& arguments, const CoreSettings& settings) {
  const auto [kind, in, out, count, dtype_number, op_number, root] = arguments;
  const auto require = [&arguments](bool condition, const auto&... problem) {
    if (!condition) throw std::invalid_argument(cat(name_of(arguments.kind), ": ", problem...));
  };
  require(static_cast<size_t>(dtype_number) < proto::kDtypeNames.size(), dtype_number, " is no allsum_dtype");
  require(static_cast<size_t>(op_number) < proto::kOpNames.size(), op_number, " is no allsum_op");
  require(root >= 0 && root < settings.world_size, "root ", root, " is not one of the ", settings.world_size,
          " ranks");
  require(count <= proto::kMaxCount, "a count of ", count, " is past the limit of ", proto::kMaxCount);

  const auto dtype = static_cast<proto::Dtype>(dtype_number);
  const auto op = static_cast<proto::Op>(op_number);
  if (count > 0) {
    const BufferUse use{kind, root, settings.rank, settings.world_size};
    require(!use.reads_input() || in != nullptr, "`in` is NULL");
    require(!use.writes_output() || out != nullptr, "`out` is NULL");
    require(!use.overlap_wrongly(reinterpret_cast<uintptr_t>(in), reinterpret_cast<uintptr_t>(out),
                                 count * size_of(dtype)),
            "`in` and `out` overlap without being in place");
  }
  // Only fp32 sums and averages, which carry gradients, are narrowed. Weights that are broadcast or gathered
  // keep every bit.
  const bool is_gradient =
      reduces(kind) && dtype == proto::Dtype::kFloat32 && (op == proto::Op::kSum || op == proto::Op::kAvg);
  return {.count = count,
          .root = static_cast<uint16_t>(root),
          .kind = kind,
          .dtype = dtype,
          .wire = is_gradient ? settings.fp32_wire : dtype,
          .op = op};
}

}  // namespace allsum::client
