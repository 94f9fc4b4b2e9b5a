// What one node needs to connect to another. NCCL carries the handle between them.
#pragma once

#include <array>
#include <cstdint>

#include "common/net/address.hpp"

namespace allsum::nccl {

using Secret = std::array<uint8_t, 16>;
Secret random_secret();

// NCCL's own sockets, on a node without the plugin, read a handle as an address and, from byte 40, their own
// state. They find no address family in the magic and zeros after it, so they fail rather than hang.
struct Handle {
  static constexpr uint32_t kMagic = 0x4d55'5341;
  static constexpr uint8_t kVersion = 1;  // of everything that two plugins say to each other

  // Throws if it is another network's or another version's.
  static Handle read(const void* bytes);
  // A link-local address needs this node's number for the link.
  net::Address address(unsigned scope_id = 0) const;

  uint32_t magic = kMagic;
  uint8_t version = kVersion;
  uint8_t family = 0;  // 0 if its maker could not listen
  uint16_t port = 0;
  std::array<uint8_t, 16> host{};
  Secret secret{};
};
static_assert(sizeof(Handle) == 40);

// The first bytes on every socket: it is number `index` of the `count` that the listener should expect.
struct Hello {
  Secret secret;
  uint32_t index;
  uint32_t count;
};

}  // namespace allsum::nccl
