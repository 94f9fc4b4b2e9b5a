// The arithmetic of each WireFormat, by the rules of reduce.hpp. No output overlaps an input.
#pragma once

#include <cstddef>
#include <span>

#include "proto/wire.hpp"

namespace allsum::reduce {

// Between `count` values of a buffer and format.bytes_for(count) bytes of a payload.
void encode(proto::WireFormat format, const std::byte* values, std::byte* payload, size_t count);
void decode(proto::WireFormat format, const std::byte* payload, std::byte* values, size_t count);

// On payloads of `bytes` bytes, which are whole groups. `op` is one that the wire carries.
void fold(proto::WireFormat format, proto::Op op, std::span<const std::byte* const> payloads, std::byte* out,
          size_t bytes);
bool has_non_finite(proto::WireFormat format, const std::byte* payload, size_t bytes);

}  // namespace allsum::reduce
