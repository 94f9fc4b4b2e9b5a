#include "common/reduce/wire_codec.hpp"

#include <array>
#include <cstring>

#include "common/reduce/kernels.hpp"
#include "common/reduce/minifloat.hpp"

namespace allsum::reduce {
namespace {

using proto::kInt8GroupBytes;
using proto::kInt8GroupElements;
using proto::Wire;
using proto::WireFormat;

// The int8 kernels take whole groups, so a last one that is short goes through this.
using WholeGroup = std::array<std::byte, kInt8GroupElements * sizeof(float)>;

void encode_int8(proto::Dtype dtype, const std::byte* values, std::byte* payload, size_t count) {
  const size_t groups = count / kInt8GroupElements;
  const size_t rest = count % kInt8GroupElements;
  chosen().quantize(dtype, values, payload, groups);
  if (rest == 0) return;
  WholeGroup last{};
  std::memcpy(last.data(), values + (count - rest) * size_of(dtype), rest * size_of(dtype));
  chosen().quantize(dtype, last.data(), payload + groups * kInt8GroupBytes, 1);
}

void decode_int8(proto::Dtype dtype, const std::byte* payload, std::byte* values, size_t count) {
  const size_t groups = count / kInt8GroupElements;
  const size_t rest = count % kInt8GroupElements;
  chosen().dequantize(dtype, payload, values, groups);
  if (rest == 0) return;
  WholeGroup last;
  chosen().dequantize(dtype, payload + groups * kInt8GroupBytes, last.data(), 1);
  std::memcpy(values + (count - rest) * size_of(dtype), last.data(), rest * size_of(dtype));
}

}  // namespace

void encode(WireFormat format, const std::byte* values, std::byte* payload, size_t count) {
  if (format.wire == Wire::kInt8) return encode_int8(format.dtype, values, payload, count);
  if (!format.is_exact()) return chosen().narrow(format.element(), values, payload, count);
  std::memcpy(payload, values, count * size_of(format.dtype));
}

void decode(WireFormat format, const std::byte* payload, std::byte* values, size_t count) {
  if (format.wire == Wire::kInt8) return decode_int8(format.dtype, payload, values, count);
  if (!format.is_exact()) return chosen().widen(format.element(), payload, values, count);
  std::memcpy(values, payload, count * size_of(format.dtype));
}

void fold(WireFormat format, proto::Op op, std::span<const std::byte* const> payloads, std::byte* out,
          size_t bytes) {
  const size_t ranks = payloads.size();
  const size_t groups = format.groups_in(bytes);
  if (format.wire == Wire::kInt8)
    return chosen().sum_quantized(payloads.data(), ranks, out, groups, op == proto::Op::kAvg ? ranks : 1);
  chosen().fold(format.element(), op, payloads.data(), ranks, out, groups, ranks);
}

bool has_non_finite(WireFormat format, const std::byte* payload, size_t bytes) {
  if (format.wire != Wire::kInt8)
    return chosen().has_non_finite(format.element(), payload, format.groups_in(bytes));
  for (size_t at = 0; at < bytes; at += kInt8GroupBytes) {
    Bf16::Stored scale = 0;
    std::memcpy(&scale, payload + at, sizeof scale);
    if ((scale & Bf16::kMagnitude) >= Bf16::kOverflow) return true;
  }
  return false;
}

}  // namespace allsum::reduce
