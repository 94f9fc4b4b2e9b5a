#pragma once

#include "common/net/stream.hpp"
#include "tests/fuzz/fuzz.hpp"

namespace allsum::fuzz {

// The real handshake of `side` on a socket pair. An honest peer plays some turns, which can reach into TLS,
// and then the input takes its place.
void feed_handshake(net::Side side, Input input);

// Each begins with `part`, the number by which the target chooses feed_handshake.
std::vector<Script> handshake_seeds(net::Side side, size_t part);

}  // namespace allsum::fuzz
