#pragma once

#include <optional>
#include <vector>

#include "common/net/stream.hpp"
#include "proto/codec.hpp"

namespace allsum::net {

// Messages over a Stream, without blocking. Errors show on the stream.
class Channel {
 public:
  explicit Channel(Fd socket);

  Stream& stream() { return stream_; }
  const Stream& stream() const { return stream_; }

  // Lifts the limit on a message's size, which before authentication is just enough for the handshake.
  void trust_peer() { reader_.set_limit(proto::kMaxMessageBytes); }

  // Sends what it can and keeps the rest for flush().
  void send(const proto::Message& message);
  void flush();
  bool has_unsent() const { return !unsent_.empty(); }

  // Empty if the socket must be waited on, or has failed.
  std::optional<proto::Message> receive();
  // The bytes of the message that receive() has just given.
  std::span<const std::byte> received_frame() const { return reader_.frame(); }

 private:
  Stream stream_;
  proto::MessageReader reader_;
  std::vector<std::byte> unsent_;
  bool has_received_ = false;
};

}  // namespace allsum::net
