#pragma once

#include <poll.h>

#include <future>
#include <optional>
#include <vector>

#include "common/net/address.hpp"
#include "common/net/handshake.hpp"

namespace allsum::net {

// One attempt to connect to a reducer, from resolving its name to the end of the handshake. It never blocks.
class Dial {
 public:
  // What an abandoned attempt passes to the next. Without it a slow resolver, or a name whose first address
  // does not answer, would make every attempt time out.
  struct RetryState {
    std::future<std::vector<Address>> lookup;
    size_t first_address = 0;
  };

  // Looks the name up afresh, since a reducer may come back at another address.
  Dial(const config::Endpoint& endpoint, Credentials credentials, RetryState retry);
  Dial(const Address& address, Credentials credentials);

  // True once the channel is ready. Call it when poll_entry() is ready, or periodically while its fd is -1.
  bool advance();
  pollfd poll_entry() const;
  // Whether it has connected, or come to another stage of the handshake, since this was last asked.
  bool has_advanced();
  const std::optional<proto::Failure>& failure() const { return failure_; }

  const Address& address() const { return addresses_[(first_address_ + tried_ - 1) % addresses_.size()]; }
  Channel take_channel() { return std::move(*channel_); }
  RetryState abandon() { return {std::move(lookup_), first_address_ + tried_}; }

 private:
  void try_next_address();

  Credentials credentials_;
  std::future<std::vector<Address>> lookup_;
  std::vector<Address> addresses_;
  size_t first_address_ = 0;
  size_t tried_ = 0;
  std::optional<Channel> channel_;
  std::optional<Handshake> handshake_;  // once connected
  std::optional<proto::Failure> failure_;
  int last_error_ = 0;
  Handshake::Stage stage_ = Handshake::Stage::kStart;
};

}  // namespace allsum::net
