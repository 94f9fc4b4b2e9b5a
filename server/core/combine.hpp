#pragma once

#include <cstddef>
#include <span>
#include <vector>

#include "proto/chunk_reader.hpp"

namespace allsum::server {

// Turns every rank's frame of one chunk into the chunk's result.
class Combiner {
 public:
  explicit Combiner(size_t world_size) : cursors_(world_size), inputs_(world_size) {}

  // `parts` has each rank's reader, and none is incomplete unless one is damaged. Writes the payload to `out`
  // and returns its header, which is not a chunk's if a part is damaged or the parts do not belong together.
  proto::ChunkHeader combine(std::span<const proto::ChunkReader> parts, std::byte* out);

 private:
  uint32_t fold(std::span<const proto::ChunkReader> parts, std::byte* out);

  std::vector<const std::byte*> cursors_;
  std::vector<const std::byte*> inputs_;
};

}  // namespace allsum::server
