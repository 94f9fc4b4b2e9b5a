#pragma once

#include <cstddef>
#include <vector>

#include "client/lib/core/settings.hpp"
#include "common/base/small_pages.hpp"
#include "proto/chunk.hpp"
#include "proto/messages.hpp"

namespace allsum::client {

// A ring with what this rank would send again for each of its latest chunks, if a slower rank still needs
// them when a reducer fails.
//
// One window of slots is enough: a reply to chunk g proves that every rank sent g, and so holds g - window.
// For the same reason no two threads ever use one slot at once.
class ReplayBuffer {
 public:
  explicit ReplayBuffer(const CoreSettings& settings) : settings_(settings) {}

  size_t window() const { return slots_.size(); }

  // `payload` is as it crossed the wire.
  void keep_packed(const proto::ChunkHeader& header, const std::byte* payload);
  // The `count` values are in the user's buffer.
  void keep(const proto::ChunkHeader& header, const std::byte* values, size_t count);
  // The same with no copy, for a chunk whose slot is used again before its call can finish.
  void borrow(const proto::ChunkHeader& header, const std::byte* values, size_t count);

  // While no lane is at work: copies the borrowed ones of `chunks`, which are all that can still be needed.
  // `window` is the next view's.
  void prepare_replay(const std::vector<uint64_t>& chunks, size_t window);
  const proto::ChunkHeader& header(uint64_t chunk) const { return slots_[chunk % window()].header; }
  std::byte* payload(uint64_t chunk) { return &payloads_[chunk % window() * settings_.chunk_bytes]; }

  // The header on its way to a reducer. A zero-copy send reads it in place, until the chunk is answered.
  proto::ChunkHeader& sent_header(uint64_t chunk) { return slots_[chunk % window()].sent_header; }

 private:
  struct Slot {
    proto::ChunkHeader header;
    const std::byte* borrowed = nullptr;
    size_t count = 0;
    proto::ChunkHeader sent_header;
  };

  const CoreSettings& settings_;
  std::vector<Slot> slots_;
  SmallPages payloads_;  // each slot has room for the largest chunk, which small ones leave unwritten
};

}  // namespace allsum::client
