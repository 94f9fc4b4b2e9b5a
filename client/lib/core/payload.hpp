// Between a user's buffer and a chunk's payload, which is in the call's WireFormat and lacks the zero blocks.
// `count` is the number of the chunk's values in that buffer.
#pragma once

#include <algorithm>
#include <cstring>

#include "common/reduce/wire_codec.hpp"
#include "proto/chunk.hpp"

namespace allsum::client {

// Sets `header.blocks` and returns the payload: `input` itself if it can go as it is, else `scratch`, which
// has room for `header.bytes`.
inline const std::byte* pack(proto::ChunkHeader& header, const std::byte* input, size_t count,
                             std::byte* scratch, bool skips_zeros) {
  if (!header.call.format().is_exact()) {
    reduce::encode(header.call.format(), input, scratch, count);
    input = scratch;
  }
  const proto::Blocks blocks = blocks_of(header);
  const bool searches = skips_zeros && !proto::looks_dense(input, header.bytes);
  header.blocks = searches ? blocks.nonzero(input) : blocks.all();
  if (header.blocks == blocks.all()) return input;

  std::byte* end = scratch;
  blocks.for_each_run(proto::edges_of(header.blocks), [&](uint32_t block, size_t offset, size_t bytes) {
    if ((header.blocks & block) == 0) return;
    std::memmove(end, input + offset, bytes);
    end += bytes;
  });
  return scratch;
}

inline void unpack(const proto::ChunkHeader& header, const std::byte* payload, std::byte* output,
                   size_t count) {
  const proto::WireFormat format = header.call.format();
  const auto unpack_run = [&](uint32_t block, size_t offset, size_t bytes) {
    const size_t first = format.elements_in(offset);
    const size_t elements = std::min(format.elements_in(bytes), count - first);
    std::byte* target = output + first * size_of(format.dtype);
    if ((header.blocks & block) == 0) {
      std::memset(target, 0, elements * size_of(format.dtype));
      return;
    }
    reduce::decode(format, payload, target, elements);
    payload += bytes;
  };
  blocks_of(header).for_each_run(proto::edges_of(header.blocks), unpack_run);
}

}  // namespace allsum::client
