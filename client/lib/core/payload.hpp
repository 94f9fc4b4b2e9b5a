// Between a user's buffer and a chunk's payload, which lacks the zero blocks and may be of half width.
#pragma once

#include <cstring>

#include "common/reduce/reduce.hpp"
#include "proto/chunk.hpp"

namespace allsum::client {

// Sets `header.blocks` and returns the payload: `input` itself if it can go as it is, else `scratch`, which
// has room for `header.bytes`.
inline const std::byte* pack(proto::ChunkHeader& header, const std::byte* input, std::byte* scratch,
                             bool skips_zeros) {
  const proto::Call& call = header.call;
  if (call.wire != call.dtype) {
    reduce::narrow(call.wire, input, scratch, header.bytes / size_of(call.wire));
    input = scratch;
  }
  const bool searches = skips_zeros && !proto::looks_dense(input, header.bytes);
  header.blocks = searches ? proto::nonzero_blocks(input, header.bytes) : proto::all_blocks(header.bytes);
  if (header.blocks == proto::all_blocks(header.bytes)) return input;

  std::byte* end = scratch;
  proto::for_each_run(header.bytes, proto::edges_of(header.blocks),
                      [&](uint32_t block, size_t offset, size_t bytes) {
                        if ((header.blocks & block) == 0) return;
                        std::memmove(end, input + offset, bytes);
                        end += bytes;
                      });
  return scratch;
}

inline void unpack(const proto::ChunkHeader& header, const std::byte* payload, std::byte* output) {
  const proto::Call& call = header.call;
  const size_t growth = size_of(call.dtype) / size_of(call.wire);
  proto::for_each_run(header.bytes, proto::edges_of(header.blocks),
                      [&](uint32_t block, size_t offset, size_t bytes) {
                        std::byte* target = output + offset * growth;
                        if ((header.blocks & block) == 0) {
                          std::memset(target, 0, bytes * growth);
                          return;
                        }
                        if (call.wire == call.dtype) {
                          std::memcpy(target, payload, bytes);
                        } else {
                          reduce::widen(call.wire, payload, target, bytes / size_of(call.wire));
                        }
                        payload += bytes;
                      });
}

}  // namespace allsum::client
