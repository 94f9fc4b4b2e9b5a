#pragma once

#include <cstddef>
#include <span>
#include <vector>

#include "proto/chunk_reader.hpp"

namespace allsum::server {

// Turns every rank's frame of one chunk into the chunk's result.
class Combiner {
 public:
  // It looks only at the frames of `ranks`.
  explicit Combiner(const proto::Ranks& ranks)
      : ranks_(ranks), cursors_(ranks.size()), inputs_(ranks.size()) {}

  // `parts` has each rank's reader, and none is incomplete unless one is damaged. Writes the payload to `out`
  // and returns its header, which is not a chunk's if a part is damaged or the parts do not belong together.
  proto::ChunkHeader combine(std::span<const proto::ChunkReader> parts, std::byte* out);

 private:
  uint32_t fold(std::span<const proto::ChunkReader> parts, std::byte* out);

  proto::Ranks ranks_;
  std::vector<const std::byte*> cursors_;
  std::vector<const std::byte*> inputs_;
};

}  // namespace allsum::server
