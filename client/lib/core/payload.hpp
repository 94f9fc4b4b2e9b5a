// Between a user's buffer and a chunk's payload, which lacks the zero blocks and may be of half width.
#pragma once

#include <cstddef>

#include "proto/chunk.hpp"

namespace allsum::client {

// Sets `header.blocks` and returns the payload: `input` itself if it can go as it is, else `scratch`, which
// has room for `header.bytes`.
const std::byte* pack(proto::ChunkHeader& header, const std::byte* input, std::byte* scratch,
                      bool skips_zeros);

void unpack(const proto::ChunkHeader& header, const std::byte* payload, std::byte* output);

}  // namespace allsum::client
