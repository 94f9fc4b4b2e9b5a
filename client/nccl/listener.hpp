// The accepting side of a connection between plugins. A listener gives NCCL a handle to carry to the peer,
// and admits only sockets that present the secret in it. Nothing here blocks.
#pragma once

#include <array>
#include <cstdint>
#include <deque>
#include <vector>

#include "client/nccl/devices.hpp"
#include "client/nccl/settings.hpp"
#include "common/net/socket.hpp"

namespace allsum::nccl {

using Secret = std::array<uint8_t, 16>;

// On a node without the plugin, NCCL's socket transport reads a handle as an address and, from byte 40, its
// own state. The magic is no address family and the rest is zero, so that transport fails instead of hanging.
struct Handle {
  static constexpr uint32_t kMagic = 0x4d55'5341;
  static constexpr uint8_t kVersion = 3;  // covers every message between two plugins

  // Throws if the handle comes from another NCCL network or another version of the plugin.
  static Handle read(const void* bytes);
  // `scope_id` is the local interface's index, which a link-local IPv6 address needs.
  net::Address address(unsigned scope_id = 0) const;

  uint32_t magic = kMagic;
  uint8_t version = kVersion;
  uint8_t family = 0;  // 0 if listening failed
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

class Listener {
 public:
  Listener(const Device& device, size_t most_sockets);

  const Handle& handle() const { return handle_; }
  // Accepts new sockets and reads their Hellos. True once all the expected sockets are admitted.
  bool advance();
  // By index; those not yet admitted are empty.
  std::vector<net::Fd>& sockets() { return sockets_; }

 private:
  struct PendingSocket {
    net::Fd socket;
    Hello hello{};
    size_t received = 0;
  };

  void read_hello(PendingSocket& pending);
  bool admits(const Hello& hello) const;

  net::Fd listener_;
  Handle handle_;
  size_t most_sockets_;
  std::deque<PendingSocket> pending_;
  std::vector<net::Fd> sockets_;
};

}  // namespace allsum::nccl
