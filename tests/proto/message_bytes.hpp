// Messages as plain bytes, without their length and checksum.
#pragma once

#include "proto/codec.hpp"

namespace allsum::test {

inline std::string hex_of(std::span<const std::byte> bytes) {
  std::string hex;
  for (const std::byte byte : bytes) {
    for (const int shift : {4, 0}) hex += "0123456789abcdef"[static_cast<int>(byte) >> shift & 15];
  }
  return hex;
}

inline std::vector<std::byte> body_of(const proto::Message& message) {
  std::vector<std::byte> wire;
  encode(message, wire);
  return {wire.begin() + 4, wire.end() - 4};
}

// Nothing if it is malformed. Throws if the reader takes it for damaged, or waits for more.
inline std::optional<proto::Message> read_body(std::span<const std::byte> body) {
  std::vector<std::byte> wire;
  proto::append_frame(body, wire);
  proto::MessageReader reader;
  std::optional<proto::Message> message;
  for (size_t i = 0; i < wire.size() && !reader.room().empty(); ++i) {
    reader.room()[0] = wire[i];
    message = reader.filled(1);
  }
  if (reader.state() == proto::MessageReader::State::kMalformed) return std::nullopt;
  return message.value();
}

}  // namespace allsum::test
