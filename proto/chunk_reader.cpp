#include "proto/chunk_reader.hpp"

#include <algorithm>
#include <cstring>
#include <utility>

#include "proto/checksum.hpp"
#include "proto/limits.hpp"

namespace allsum::proto {

ChunkReader::ChunkReader(size_t world_size, size_t chunk_bytes, size_t capacity)
    : world_size_(world_size),
      chunk_bytes_(chunk_bytes),
      capacity_(std::max(capacity, largest_frame(chunk_bytes))),
      own_(std::make_unique_for_overwrite<std::byte[]>(capacity_)),
      buffer_(own_.get(), capacity_) {}

size_t ChunkReader::largest_frame(size_t chunk_bytes) {
  return kHeaderBytes + std::max(chunk_bytes, kMaxText);
}

void ChunkReader::borrow(std::span<std::byte> memory) {
  // For a few frames' room, moving the part of one there and back would not pay.
  if (is_incomplete() && memory.size() >= 4 * capacity_) move_to(memory);
}

void ChunkReader::give_back() {
  if (buffer_.data() == own_.get()) return;
  if (!is_incomplete()) end_ = begin_;  // nothing after a bad frame is of use
  move_to({own_.get(), capacity_});
}

void ChunkReader::move_to(std::span<std::byte> memory) {
  std::memmove(memory.data(), buffer_.data() + begin_, end_ - begin_);
  buffer_ = memory;
  end_ -= std::exchange(begin_, 0);
}

void ChunkReader::filled(size_t bytes) {
  end_ += bytes;
  if (state_ == State::kIncomplete) look_at_front();
}

void ChunkReader::pop() {
  begin_ += kHeaderBytes + payload_bytes(header_);
  state_ = State::kIncomplete;
  look_at_front();
}

void ChunkReader::look_at_front() {
  const size_t held = end_ - begin_;
  if (held >= kHeaderBytes) {
    std::memcpy(&header_, buffer_.data() + begin_, kHeaderBytes);
    if (header_checksum_of(header_) != header_.header_checksum) {
      state_ = State::kDamaged;
    } else if (!is_well_formed(header_, world_size_, chunk_bytes_)) {
      state_ = State::kMalformed;
    } else if (held >= kHeaderBytes + payload_bytes(header_)) {
      const bool is_intact =
          trusts_payloads_ || checksum(payload(), payload_bytes(header_)) == header_.payload_checksum;
      state_ = is_intact ? State::kReady : State::kDamaged;
    }
  }
  // Only part of one frame is ever moved, and going back to the start keeps the buffer in cache.
  const bool cramped = buffer_.size() - begin_ < std::max(buffer_.size() / 2, largest_frame(chunk_bytes_));
  if (state_ == State::kIncomplete && begin_ > 0 && (held == 0 || cramped)) move_to(buffer_);
}

}  // namespace allsum::proto
