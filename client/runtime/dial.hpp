#pragma once

#include <poll.h>

#include <future>
#include <optional>
#include <vector>

#include "common/net/address.hpp"
#include "common/net/handshake.hpp"

namespace allsum::client {

// One try at a connection to a reducer, from its name to the end of the handshake, without ever blocking.
class Dial {
 public:
  // Looks the name up afresh, since a reducer may come back at another address.
  Dial(const config::Endpoint& endpoint, net::Credentials credentials);
  Dial(const net::Address& address, net::Credentials credentials);

  // True once the channel is ready. To be called when poll_entry() is, or now and then while that has no
  // descriptor.
  bool advance();
  pollfd poll_entry() const;
  const std::optional<proto::Failure>& failure() const { return failure_; }

  const net::Address& address() const { return addresses_[tried_ - 1]; }
  net::Channel take_channel() { return std::move(*channel_); }

 private:
  void try_next_address();

  net::Credentials credentials_;
  std::future<std::vector<net::Address>> lookup_;
  std::vector<net::Address> addresses_;
  size_t tried_ = 0;
  std::optional<net::Channel> channel_;
  std::optional<net::Handshake> handshake_;  // once connected
  std::optional<proto::Failure> failure_;
  int last_error_ = 0;
};

}  // namespace allsum::client
