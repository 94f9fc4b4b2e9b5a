#pragma once

#include <cstddef>
#include <memory>
#include <span>

#include "proto/chunk.hpp"

namespace allsum::proto {

// Finds frames in a lane's byte stream. One read may bring many, and they are used where they landed. A frame
// is ready only once all of it is here and has passed its checksums, so no part of a torn or damaged chunk
// reaches a sum, a replay or a user's buffer.
class ChunkReader {
 public:
  enum class State { kIncomplete, kReady, kDamaged, kMalformed };

  // The buffer is as large as `capacity`, or as one frame if that is more.
  ChunkReader(size_t world_size, size_t chunk_bytes, size_t capacity);
  static size_t largest_frame(size_t chunk_bytes);

  // For a stream in TLS, which protects payloads better than their checksums would.
  void trust_payloads() { trusts_payloads_ = true; }

  // Works in `memory`, if that is far larger, until give_back(). So many readers can share one large buffer
  // that stays in cache. Both are for times when no frame is ready.
  void borrow(std::span<std::byte> memory);
  void give_back();

  // Where the next bytes go. Empty only while a frame is ready, or after a bad one.
  std::span<std::byte> room() { return buffer_.subspan(end_); }
  void filled(size_t bytes);

  State state() const { return state_; }
  bool is_incomplete() const { return state_ == State::kIncomplete; }
  const ChunkHeader& header() const { return header_; }
  const std::byte* payload() const { return buffer_.data() + begin_ + kHeaderBytes; }
  void pop();

  bool holds_part_of_a_frame() const { return is_incomplete() && end_ > begin_; }

 private:
  void look_at_front();
  void move_to(std::span<std::byte> memory);

  size_t world_size_;
  size_t chunk_bytes_;
  size_t capacity_;
  std::unique_ptr<std::byte[]> own_;
  std::span<std::byte> buffer_;
  bool trusts_payloads_ = false;
  size_t begin_ = 0;
  size_t end_ = 0;
  State state_ = State::kIncomplete;
  ChunkHeader header_;
};

}  // namespace allsum::proto
