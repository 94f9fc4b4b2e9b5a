#pragma once

#include <openssl/evp.h>

#include <array>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>

#include "proto/messages.hpp"

namespace allsum::net {

// Protects the records of one direction of a TLS 1.3 connection (RFC 8446, sections 5.2 and 7), with
// TLS_AES_128_GCM_SHA256 and no padding. It throws std::runtime_error if OpenSSL runs out of memory.
class RecordCipher {
 public:
  enum class Direction { kOpening, kSealing };
  enum class Type : uint8_t { kAlert = 21, kHandshake = 22, kData = 23 };

  static constexpr size_t kHeaderBytes = 5;
  static constexpr size_t kTagBytes = 16;
  static constexpr size_t kOverhead = kHeaderBytes + sizeof(Type) + kTagBytes;
  static constexpr size_t kMostContent = 16 << 10;
  static constexpr size_t kLargestRecord = kMostContent + kOverhead;

  // The size of the whole record that starts with `header`, if that is a legal one.
  static std::optional<size_t> record_bytes(const std::byte* header);

  RecordCipher(Direction direction, const proto::Bytes32& traffic_secret);

  // Under the present key.
  uint64_t records() const { return sequence_; }
  void update_key();

  // A record is sealed in steps, so that its content may come in pieces. Each gives the end of what it wrote.
  std::byte* begin(size_t content_bytes, std::byte* out);
  std::byte* append(std::span<const std::byte> content, std::byte* out);
  std::byte* finish(Type type, std::byte* out);

  // Writes the content, which is kOverhead shorter than the record. If the record is not authentic, the
  // result is empty and what was written must not be used.
  std::optional<Type> open(std::span<const std::byte> record, std::byte* out);

 private:
  void derive_key();
  void start_record(const std::byte* header);

  Direction direction_;
  proto::Bytes32 secret_;
  std::array<uint8_t, 12> iv_{};
  uint64_t sequence_ = 0;
  std::unique_ptr<EVP_CIPHER_CTX, decltype(&EVP_CIPHER_CTX_free)> context_;
};

}  // namespace allsum::net
