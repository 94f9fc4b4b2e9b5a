// A fuzz target reads its input as a script: bytes that choose what happens next, and bytes from the network.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <initializer_list>
#include <span>
#include <string_view>
#include <vector>

#include "proto/chunk.hpp"
#include "proto/codec.hpp"

namespace allsum::fuzz {

using Bytes = std::vector<std::byte>;
using ByteView = std::span<const std::byte>;

// The fuzzer's bytes. Past their end it gives zeros and empty pieces.
class Input {
 public:
  explicit Input(ByteView bytes) : rest_(bytes) {}

  bool empty() const { return rest_.empty(); }
  size_t number() { return empty() ? 0 : static_cast<size_t>(take(1)[0]); }
  ByteView piece() { return take(number()); }
  ByteView rest() { return take(rest_.size()); }

 private:
  ByteView take(size_t size) {
    const ByteView front = rest_.first(std::min(size, rest_.size()));
    rest_ = rest_.subspan(front.size());
    return front;
  }

  ByteView rest_;
};

// Writes what Input reads.
struct Script {
  Bytes bytes;

  Script(std::initializer_list<size_t> head) { numbers(head); }
  Script& numbers(std::initializer_list<size_t> values) {
    for (const size_t value : values) bytes.push_back(static_cast<std::byte>(value));
    return *this;
  }
  Script& raw(ByteView data) {
    bytes.insert(bytes.end(), data.begin(), data.end());
    return *this;
  }
  Script& step(size_t action, size_t subject, ByteView piece = {}) {
    return numbers({action, subject, piece.size()}).raw(piece);
  }
};

// Each target defines these two.
void run(Input input);
std::vector<Script> seeds();

inline void require(bool condition, const char* promise) {
  if (condition) return;
  (void)std::fprintf(stderr, "broken: %s\n", promise);
  std::abort();
}

inline void require_one_line(std::string_view text) {
  require(std::ranges::none_of(text, [](unsigned char c) { return c < ' '; }),
          "a peer's text puts no control character in a log or an error");
}

inline ByteView bytes_of(std::string_view text) { return std::as_bytes(std::span(text)); }
inline std::string_view text_of(ByteView bytes) {
  return {reinterpret_cast<const char*>(bytes.data()), bytes.size()};
}

inline Bytes encoded(const proto::Message& message) {
  Bytes bytes;
  proto::encode(message, bytes);
  return bytes;
}

// An edit that breaks a checksum would test nothing behind it. So these two recompute the checksums of a
// piece that has the shape of a frame, and leave any other as it is.
inline Bytes resealed_message(ByteView piece) {
  constexpr size_t kEdge = 4;  // the length and its guard in front, and the checksum behind
  if (piece.size() <= 2 * kEdge || piece[1] != std::byte{0}) return {piece.begin(), piece.end()};
  Bytes bytes;
  proto::append_frame(piece.subspan(kEdge, piece.size() - 2 * kEdge), bytes);
  return bytes;
}

inline Bytes resealed_chunk(ByteView piece) {
  Bytes bytes(piece.begin(), piece.end());
  proto::ChunkHeader header;
  if (bytes.size() < sizeof header) return bytes;
  std::memcpy(&header, bytes.data(), sizeof header);
  if (payload_bytes(header) > bytes.size() - sizeof header) return bytes;
  seal(header, bytes.data() + sizeof header);
  std::memcpy(bytes.data(), &header, sizeof header);
  return bytes;
}

// A chunk frame with a filler payload and no checksums.
inline Bytes frame(const proto::ChunkHeader& header) {
  const auto head = std::as_bytes(std::span(&header, 1));
  Bytes bytes(head.begin(), head.end());
  bytes.resize(head.size() + payload_bytes(header), std::byte{0x3c});
  return bytes;
}

// As a socket would: moves what fits from the front of `bytes` to `room`, and returns how much.
inline size_t pour(ByteView& bytes, std::span<std::byte> room) {
  const size_t size = std::min(bytes.size(), room.size());
  std::copy_n(bytes.begin(), size, room.begin());
  bytes = bytes.subspan(size);
  return size;
}

}  // namespace allsum::fuzz
