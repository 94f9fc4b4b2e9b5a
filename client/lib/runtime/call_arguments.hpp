#pragma once

#include <stdexcept>

#include "client/lib/boundary.hpp"
#include "client/lib/core/settings.hpp"
#include "client/lib/wire_choice.hpp"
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
  const OpOnWire op = OpOnWire::of(op_number);
  require(root >= 0 && root < settings.world_size, "root ", root, " is not one of the ", settings.world_size,
          " ranks");
  require(count <= proto::kMaxCount, "a count of ", count, " is past the limit of ", proto::kMaxCount);

  const auto dtype = static_cast<proto::Dtype>(dtype_number);
  if (count > 0) {
    const BufferUse use{kind, root, settings.rank, settings.world_size};
    require(!use.reads_input() || in != nullptr, "`in` is NULL");
    require(!use.writes_output() || out != nullptr, "`out` is NULL");
    require(!use.overlap_wrongly(reinterpret_cast<uintptr_t>(in), reinterpret_cast<uintptr_t>(out),
                                 count * size_of(dtype)),
            "`in` and `out` overlap without being in place");
  }
  const proto::Wire wire = choose_wire(settings.wire, kind, dtype, op, count, settings.world_size);
  const size_t group_bytes = proto::WireFormat{wire, dtype}.group_bytes();
  require(settings.chunk_bytes >= group_bytes, "the ", name_of(wire),
          " wire needs an ALLSUM_CHUNK of at least ", group_bytes, " bytes");
  return {.count = count,
          .root = static_cast<uint16_t>(root),
          .kind = kind,
          .dtype = dtype,
          .wire = wire,
          .op = op.op};
}

}  // namespace allsum::client
