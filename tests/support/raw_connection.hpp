// One end of a loopback connection that a test drives by hand. Every wait is bounded, and throws.
#pragma once

#include <string>
#include <string_view>

#include "common/net/handshake.hpp"
#include "common/net/socket.hpp"

namespace allsum::test {

net::Address address_of(const std::string& text);

class RawConnection {
 public:
  explicit RawConnection(const std::string& address);
  // Takes the next connection, to play the reducer.
  explicit RawConnection(const net::Fd& listener);

  // Sends the first message of a handshake with no token. shake_hands() works with or without that.
  void send_open() { handshake_.advance(channel_); }
  void shake_hands();
  proto::ReducerId reducer() const { return handshake_.reducer(); }
  void send(const proto::Message& message) { channel_.send(message); }
  void send_bytes(std::string_view bytes);

  // Skips messages of other types.
  template <class Wanted>
  Wanted await() {
    for (;;) {
      const proto::Message message = next();
      if (const auto* wanted = std::get_if<Wanted>(&message)) return *wanted;
    }
  }
  // Returns what came until then.
  std::string await_close();
  void read_exactly(std::span<std::byte> into);

 private:
  proto::Message next();

  net::Channel channel_;
  net::Handshake handshake_{net::Side::kWorker, {}};
};

}  // namespace allsum::test
