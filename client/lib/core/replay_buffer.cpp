#include "client/lib/core/replay_buffer.hpp"

#include <algorithm>

#include "client/lib/core/payload.hpp"

namespace allsum::client {

void ReplayBuffer::keep_packed(const proto::ChunkHeader& header, const std::byte* payload) {
  borrow(header, nullptr, 0);
  std::copy_n(payload, payload_bytes(header), this->payload(header.chunk));
}

void ReplayBuffer::keep(const proto::ChunkHeader& header, const std::byte* values, size_t count) {
  borrow(header, nullptr, 0);
  std::byte* kept = payload(header.chunk);
  if (pack(slots_[header.chunk % window()].header, values, count, kept, settings_.skips_zeros) != kept)
    std::copy_n(values, header.bytes, kept);
}

void ReplayBuffer::borrow(const proto::ChunkHeader& header, const std::byte* values, size_t count) {
  Slot& slot = slots_[header.chunk % window()];
  slot.header = header;
  slot.borrowed = values;
  slot.count = count;
}

void ReplayBuffer::prepare_replay(const std::vector<uint64_t>& chunks, size_t window) {
  for (const uint64_t chunk : chunks) {
    const Slot slot = slots_[chunk % slots_.size()];
    if (slot.borrowed != nullptr) keep(slot.header, slot.borrowed, slot.count);
  }
  if (window == slots_.size()) return;
  ReplayBuffer larger(settings_);
  larger.slots_.resize(window);
  larger.payloads_ = allocate_small_pages(window * settings_.chunk_bytes);
  for (const uint64_t chunk : chunks) larger.keep_packed(header(chunk), payload(chunk));
  slots_ = std::move(larger.slots_);
  payloads_ = std::move(larger.payloads_);
}

}  // namespace allsum::client
