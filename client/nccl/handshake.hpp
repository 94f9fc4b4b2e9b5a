// From a handle that NCCL carries between nodes to sockets that only its holder can have opened.
// Nothing here blocks, and each object belongs to one thread at a time.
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
  net::Address address(unsigned link = 0) const;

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
  // A caller that has not said hello after `patience` is dropped.
  Listener(const Device& device, size_t most_sockets, Seconds patience);

  const Handle& handle() const { return handle_; }
  // Admits who has called. True once every socket is there.
  bool advance();
  // By index; those not yet admitted are empty.
  std::vector<net::Fd>& sockets() { return sockets_; }

 private:
  struct Caller {
    net::Fd socket;
    Clock::time_point since;
    Hello hello{};
    size_t received = 0;
  };

  void hear(Caller& caller);
  bool admits(const Hello& hello) const;

  net::Fd listener_;
  Handle handle_;
  size_t most_sockets_;
  Seconds patience_;
  std::deque<Caller> callers_;
  std::vector<net::Fd> sockets_;
};

class Dialer {
 public:
  // Opens the sockets from `first` up to `last`, of `count` in all.
  Dialer(const Device& device, const Handle& handle, size_t first, size_t last, size_t count, Seconds limit);

  // True once all have said hello. It does not wait for the listener, whose thread may be busy.
  bool advance();
  bool expired() const { return Clock::now() - started_ > limit_; }
  std::vector<net::Fd>& sockets() { return sockets_; }

 private:
  [[noreturn]] void fail(int error) const;

  net::Address address_;
  Hello next_hello_;
  Seconds limit_;
  Clock::time_point started_ = Clock::now();
  std::vector<net::Fd> sockets_;
  size_t greeted_ = 0;
};

}  // namespace allsum::nccl
