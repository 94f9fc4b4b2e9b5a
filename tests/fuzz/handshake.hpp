#pragma once

#include <sys/socket.h>

#include <array>
#include <csignal>

#include "common/net/handshake.hpp"
#include "tests/fuzz/fuzz.hpp"

namespace allsum::fuzz {

using net::Side;

inline constexpr size_t kMostTurns = 6;  // enough to finish TLS

// The real handshake of `side` on a socket pair. An honest peer plays some turns, which can reach into TLS,
// and then the input takes its place.
inline void feed_handshake(Side side, Input input) {
  [[maybe_unused]] static const auto before = std::signal(SIGPIPE, SIG_IGN);
  const size_t features = input.number();
  const size_t honest_turns = input.number() % kMostTurns;
  const net::Credentials credentials{(features & proto::kHasToken) != 0 ? "a secret" : "",
                                     (features & proto::kEncrypts) != 0};
  std::array<int, 2> ends{};
  require(socketpair(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK, 0, ends.data()) == 0, "there is a socket pair");
  net::Channel ours{net::Fd(ends[0])};
  net::Channel theirs{net::Fd(ends[1])};
  net::Handshake handshake(side, credentials);
  net::Handshake honest(side == Side::kWorker ? Side::kReducer : Side::kWorker, credentials);
  for (size_t turn = 0; turn < honest_turns; ++turn) {
    honest.advance(theirs);
    handshake.advance(ours);
  }

  const ByteView bytes = input.rest();
  send(theirs.stream().socket().get(), bytes.data(), bytes.size(), MSG_NOSIGNAL);
  if (handshake.advance(ours)) {
    require(honest_turns > 0, "nobody gets in without answering this connection's challenge");
    while (ours.receive()) require(!credentials.encrypt, "no message gets into TLS from outside");
  }
  require_one_line(ours.stream().error());
}

// Each begins with `part`, the number by which the target chooses feed_handshake.
inline std::vector<Script> handshake_seeds(Side side, size_t part) {
  std::vector<Script> scripts;
  for (size_t features = 0; features <= (proto::kHasToken | proto::kEncrypts); ++features) {
    const proto::Message first = side == Side::kWorker
                                     ? proto::Message(proto::Challenge{.features = features})
                                     : proto::Open{.features = features};
    scripts.push_back(Script{part, features, 0}.raw(encoded(first)).raw(encoded(proto::Proof{})));
  }
  for (size_t turns = 0; turns < kMostTurns; ++turns) {
    scripts.push_back(
        Script{part, proto::kHasToken, turns}.raw(encoded(proto::Refusal{.reason = "no\nroom"})));
  }
  // The head of a TLS record, after the proofs and after TLS's own handshake.
  for (const size_t turns : {size_t{3}, kMostTurns - 1}) {
    scripts.push_back({part, proto::kHasToken | proto::kEncrypts, turns, 22, 3, 3, 0, 4, 1, 0, 0, 0});
  }
  return scripts;
}

}  // namespace allsum::fuzz
