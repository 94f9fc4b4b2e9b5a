#include "client/lib/runtime/request.hpp"

#include <stdexcept>

#include "common/base/text.hpp"
#include "proto/limits.hpp"

namespace allsum::client {
namespace {

using proto::Kind;

template <class... Parts>
void require(bool condition, const Request& request, const Parts&... problem) {
  if (!condition) throw std::invalid_argument(cat(name_of(request.kind), ": ", problem...));
}

void check_buffers(const Request& request, size_t element_bytes, const Settings& settings) {
  const bool is_root = request.root == settings.rank;
  const bool reads = request.kind != Kind::kBroadcast || is_root;
  const bool writes = request.kind != Kind::kReduce || is_root;
  require(!reads || request.in != nullptr, request, "`in` is NULL");
  require(!writes || request.out != nullptr, request, "`out` is NULL");
  if (!reads || !writes) return;

  const size_t part = request.count * element_bytes;
  const size_t in_parts = request.kind == Kind::kReduceScatter ? settings.world_size : 1;
  const size_t out_parts = request.kind == Kind::kAllGather ? settings.world_size : 1;
  const auto in = reinterpret_cast<uintptr_t>(request.in);
  const auto out = reinterpret_cast<uintptr_t>(request.out);
  const bool apart = in + in_parts * part <= out || out + out_parts * part <= in;
  const bool in_place =
      in + (in_parts > 1 ? settings.rank * part : 0) == out + (out_parts > 1 ? settings.rank * part : 0);
  require(apart || in_place, request, "`in` and `out` overlap without being in place");
}

}  // namespace

proto::Call to_call(const Request& request, const Settings& settings) {
  require(static_cast<size_t>(request.dtype) < proto::kDtypeNames.size(), request, request.dtype,
          " is no allsum_dtype");
  require(static_cast<size_t>(request.op) < proto::kOpNames.size(), request, request.op, " is no allsum_op");
  require(request.root >= 0 && request.root < settings.world_size, request, "root ", request.root,
          " is not one of the ", settings.world_size, " ranks");
  require(request.count <= proto::kMaxCount, request, "a count of ", request.count, " is past the limit of ",
          proto::kMaxCount);

  const auto dtype = static_cast<proto::Dtype>(request.dtype);
  const auto op = static_cast<proto::Op>(request.op);
  if (request.count > 0) check_buffers(request, size_of(dtype), settings);
  // Only what gradients go through is narrowed. Weights that are broadcast or gathered keep every bit.
  const bool is_gradient = reduces(request.kind) && dtype == proto::Dtype::kFloat32 &&
                           (op == proto::Op::kSum || op == proto::Op::kAvg);
  return {.count = request.count,
          .root = static_cast<uint16_t>(request.root),
          .kind = request.kind,
          .dtype = dtype,
          .wire = is_gradient ? settings.fp32_wire : dtype,
          .op = op};
}

}  // namespace allsum::client
