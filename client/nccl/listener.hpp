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

class Listener {
 public:
  // A caller that has not said hello after `hello_timeout` is dropped.
  Listener(const Device& device, size_t most_sockets, Seconds hello_timeout);

  const Handle& handle() const { return handle_; }
  // Admits who has called. True once every socket is there.
  bool advance();
  // By index; those not yet admitted are empty.
  std::vector<net::Fd>& sockets() { return sockets_; }

 private:
  struct PendingSocket {
    net::Fd socket;
    Clock::time_point since;
    Hello hello{};
    size_t received = 0;
  };

  void read_hello(PendingSocket& pending);
  bool admits(const Hello& hello) const;

  net::Fd listener_;
  Handle handle_;
  size_t most_sockets_;
  Seconds hello_timeout_;
  std::deque<PendingSocket> pending_;
  std::vector<net::Fd> sockets_;
};

}  // namespace allsum::nccl
