#pragma once

#include <poll.h>

#include <optional>

#include "common/net/address.hpp"
#include "common/net/handshake.hpp"

namespace allsum::net {

// One attempt to connect to a reducer, to the end of the handshake. It never blocks.
class Dial {
 public:
  Dial(const Address& address, Credentials credentials);

  // True once the channel is ready. Call it when poll_entry() is ready.
  bool advance();
  // Its descriptor is -1 once there is a failure.
  pollfd poll_entry() const;
  // Whether it has connected, or come to another stage of the handshake, since this was last asked.
  bool has_advanced();
  const std::optional<proto::Failure>& failure() const { return failure_; }

  proto::ReducerId reducer() const { return handshake_->reducer(); }
  Channel take_channel() { return std::move(*channel_); }

 private:
  void fail(int error);

  Credentials credentials_;
  std::optional<Channel> channel_;
  std::optional<Handshake> handshake_;  // once connected
  std::optional<proto::Failure> failure_;
  Handshake::Stage stage_ = Handshake::Stage::kStart;
};

}  // namespace allsum::net
