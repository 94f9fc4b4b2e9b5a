#pragma once

#include <cstddef>
#include <memory>
#include <vector>

#include "proto/chunk.hpp"

namespace allsum::client {

// A ring with what this rank would send again for each of its latest chunks, if a slower rank still needs
// them when a reducer fails. The user's buffer cannot serve, since by then it may hold the sum or anything
// else.
//
// One window of slots is enough: a reply to chunk g proves that every rank sent g, and so holds g - window.
// For the same reason no two threads ever use one slot at once.
class ReplayBuffer {
 public:
  ReplayBuffer(size_t window, size_t chunk_bytes)
      : chunk_bytes_(chunk_bytes),
        headers_(window),
        sent_headers_(window),
        payloads_(std::make_unique_for_overwrite<std::byte[]>(window * chunk_bytes)) {}

  proto::ChunkHeader& header(uint64_t chunk) { return headers_[slot(chunk)]; }
  // The header on its way to a reducer. A zero-copy send reads it in place, until the chunk is answered.
  proto::ChunkHeader& sent_header(uint64_t chunk) { return sent_headers_[slot(chunk)]; }
  std::byte* payload(uint64_t chunk) { return &payloads_[slot(chunk) * chunk_bytes_]; }

 private:
  size_t slot(uint64_t chunk) const { return chunk % headers_.size(); }

  size_t chunk_bytes_;
  std::vector<proto::ChunkHeader> headers_;
  std::vector<proto::ChunkHeader> sent_headers_;
  std::unique_ptr<std::byte[]> payloads_;
};

}  // namespace allsum::client
