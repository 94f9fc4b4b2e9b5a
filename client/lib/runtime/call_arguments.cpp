#include "client/lib/runtime/call_arguments.hpp"

#include <stdexcept>

#include "client/lib/boundary.hpp"
#include "common/base/text.hpp"
#include "proto/limits.hpp"

namespace allsum::client {
namespace {

template <class... Parts>
void require(bool condition, const CallArguments& arguments, const Parts&... problem) {
  if (!condition) throw std::invalid_argument(cat(name_of(arguments.kind), ": ", problem...));
}

void check_buffers(const CallArguments& arguments, size_t element_bytes, const CoreSettings& settings) {
  const BufferUse use{arguments.kind, arguments.root, settings.rank, settings.world_size};
  require(!use.reads_input() || arguments.in != nullptr, arguments, "`in` is NULL");
  require(!use.writes_output() || arguments.out != nullptr, arguments, "`out` is NULL");
  require(!use.overlap_wrongly(reinterpret_cast<uintptr_t>(arguments.in),
                               reinterpret_cast<uintptr_t>(arguments.out), arguments.count * element_bytes),
          arguments, "`in` and `out` overlap without being in place");
}

}  // namespace

proto::Call to_call(const CallArguments& arguments, const CoreSettings& settings) {
  require(static_cast<size_t>(arguments.dtype) < proto::kDtypeNames.size(), arguments, arguments.dtype,
          " is no allsum_dtype");
  require(static_cast<size_t>(arguments.op) < proto::kOpNames.size(), arguments, arguments.op,
          " is no allsum_op");
  require(arguments.root >= 0 && arguments.root < settings.world_size, arguments, "root ", arguments.root,
          " is not one of the ", settings.world_size, " ranks");
  require(arguments.count <= proto::kMaxCount, arguments, "a count of ", arguments.count,
          " is past the limit of ", proto::kMaxCount);

  const auto dtype = static_cast<proto::Dtype>(arguments.dtype);
  const auto op = static_cast<proto::Op>(arguments.op);
  if (arguments.count > 0) check_buffers(arguments, size_of(dtype), settings);
  // Only fp32 sums and averages, which carry gradients, are narrowed. Weights that are broadcast or gathered
  // keep every bit.
  const bool is_gradient = reduces(arguments.kind) && dtype == proto::Dtype::kFloat32 &&
                           (op == proto::Op::kSum || op == proto::Op::kAvg);
  return {.count = arguments.count,
          .root = static_cast<uint16_t>(arguments.root),
          .kind = arguments.kind,
          .dtype = dtype,
          .wire = is_gradient ? settings.fp32_wire : dtype,
          .op = op};
}

}  // namespace allsum::client
