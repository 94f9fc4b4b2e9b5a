#pragma once

#include <cstdint>
#include <string>

#include "common/net/channel.hpp"

namespace allsum::net {

struct Credentials {
  std::string token;
  bool encrypt = false;  // a worker asks for TLS; a reducer insists on it
};

// Makes OpenSSL register its exit hook now, so that a hook registered later can still use OpenSSL.
void initialise_openssl();

// The start of every connection: the two sides agree on a version, prove that they hold the token without
// sending it, and switch to TLS if the worker asks. The worker proves first, so an unauthenticated caller
// receives nothing from which to guess the token.
class Handshake {
 public:
  enum class Stage { kStart, kAwaitOpen, kAwaitChallenge, kAwaitProof, kProven, kSecuring };

  // Only a reducer gives `reducer`, its own id.
  Handshake(Side side, Credentials credentials, proto::ReducerId reducer = 0);

  // Goes as far as the socket allows, and is true once done. A failure shows on the channel's stream.
  bool advance(Channel& channel);
  bool wants_write(const Channel& channel) const {
    return channel.has_unsent() || channel.stream().tls_wants_write();
  }

  proto::ReducerId reducer() const { return reducer_; }
  Stage stage() const { return stage_; }
  // Whether the failure was a refusal, which a retry would not change.
  bool refused() const { return refused_; }

 private:
  void on_message(Channel& channel, const proto::Message& message);
  void on_open(Channel& channel, const proto::Open& open);
  void on_challenge(Channel& channel, const proto::Challenge& challenge);
  void on_proof(Channel& channel, const proto::Proof& proof);
  void send_opening(Channel& channel, const proto::Message& message);
  void note_opening(const Channel& channel);
  void refuse(Channel& channel, const std::string& reason, bool may_be_damage = false);
  uint64_t own_features() const;
  proto::Bytes32 sign(std::string_view purpose) const;

  Side side_;
  Credentials credentials_;
  proto::ReducerId reducer_;
  Stage stage_;
  std::vector<std::byte> transcript_;  // Open and Challenge, as they crossed the wire
  bool encrypts_ = false;
  bool refused_ = false;
};

}  // namespace allsum::net
