#pragma once

#include <openssl/ssl.h>

#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "common/net/record_cipher.hpp"
#include "common/net/stream.hpp"

namespace allsum::net {

// The TLS of a Stream, whose functions these are. OpenSSL's libssl does the handshake. The records then go
// straight between the caller's memory and the socket's buffer, since libssl would copy each byte two or
// three times and make a system call for each record.
class Tls {
 public:
  Tls(Stream& stream, Side side, const proto::Bytes32& key, uint64_t records_per_key);

  bool finish_handshake(Stream& stream);
  bool wants_write() const { return ssl_ && SSL_want_write(ssl_.get()); }
  size_t read(Stream& stream, std::span<std::byte> into);
  size_t write(Stream& stream, std::span<const iovec> parts);

 private:
  static SSL_CTX* make_context();
  static void take_secret(const SSL* ssl, const char* line);

  // Moves the content of whole records from the front of `records` to that of `into`, and shortens both.
  void open_records(Stream& stream, std::span<const std::byte>& records, std::span<std::byte>& into);
  void reject_record(Stream& stream);
  std::byte* seal(RecordCipher::Type type, std::span<const std::byte> content, std::byte* out);
  // Both give true if nothing is left unsent.
  bool send(Stream& stream, std::span<const std::byte> records);
  bool send_rest(Stream& stream);

  proto::Bytes32 key_;
  uint64_t records_per_key_;
  std::unique_ptr<SSL, decltype(&SSL_free)> ssl_{nullptr, SSL_free};  // until the handshake is done
  std::optional<proto::Bytes32> our_secret_;
  std::optional<proto::Bytes32> their_secret_;
  std::optional<RecordCipher> sealer_;
  std::optional<RecordCipher> opener_;

  std::vector<std::byte> unopened_;
  std::vector<std::byte> unread_;  // content that the caller had no room for
  std::vector<std::byte> unsent_;
  size_t uncounted_ = 0;  // bytes that are sealed, and that write() has not yet counted
};

}  // namespace allsum::net
