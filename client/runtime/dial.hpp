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
  // What a try that is given up leaves to the next. Otherwise a slow resolver, or a name whose first address
  // is silent, would use up the time of every try.
  struct Leftover {
    std::future<std::vector<net::Address>> lookup;
    size_t first_address = 0;
  };

  // Looks the name up afresh, since a reducer may come back at another address.
  Dial(const config::Endpoint& endpoint, net::Credentials credentials, Leftover leftover);
  Dial(const net::Address& address, net::Credentials credentials);

  // True once the channel is ready. To be called when poll_entry() is, or now and then while that has no
  // descriptor.
  bool advance();
  pollfd poll_entry() const;
  // Whether it has connected, or come to another stage of the handshake, since this was last asked.
  bool take_step();
  const std::optional<proto::Failure>& failure() const { return failure_; }

  const net::Address& address() const {
    return addresses_[(first_address_ + tried_ - 1) % addresses_.size()];
  }
  net::Channel take_channel() { return std::move(*channel_); }
  Leftover give_up() { return {std::move(lookup_), first_address_ + tried_}; }

 private:
  void try_next_address();

  net::Credentials credentials_;
  std::future<std::vector<net::Address>> lookup_;
  std::vector<net::Address> addresses_;
  size_t first_address_ = 0;
  size_t tried_ = 0;
  std::optional<net::Channel> channel_;
  std::optional<net::Handshake> handshake_;  // once connected
  std::optional<proto::Failure> failure_;
  int last_error_ = 0;
  net::Handshake::Stage stage_ = net::Handshake::Stage::kStart;
};

}  // namespace allsum::client
