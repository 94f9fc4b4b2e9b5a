// Messages as bytes: a 32-bit length, the message's number, then its fields, little-endian.
#pragma once

#include <cstddef>
#include <optional>
#include <span>
#include <vector>

#include "proto/messages.hpp"

namespace allsum::proto {

inline constexpr size_t kMaxMessageBytes = 32 << 10;
inline constexpr size_t kMaxHandshakeBytes = 512;

// Appends to `out`. Strings are cut to kMaxText.
void encode(const Message& message, std::vector<std::byte>& out);

// Finds messages in a byte stream. It asks for no byte beyond the current one, so the stream can switch to
// TLS or to chunks after any of them.
class MessageReader {
 public:
  void set_limit(size_t bytes) { limit_ = bytes; }

  // Where the next bytes go. Empty once malformed.
  std::span<std::byte> room() { return std::span(buffer_).subspan(held_); }
  std::optional<Message> filled(size_t bytes);
  bool malformed() const { return buffer_.empty(); }

 private:
  static constexpr size_t kLengthBytes = 4;
  void expect(size_t bytes, bool in_body);

  size_t limit_ = kMaxMessageBytes;
  std::vector<std::byte> buffer_ = std::vector<std::byte>(kLengthBytes);
  size_t held_ = 0;
  bool in_body_ = false;
};

}  // namespace allsum::proto
