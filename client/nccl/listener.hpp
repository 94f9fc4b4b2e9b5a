#pragma once

#include <deque>
#include <vector>

#include "client/nccl/devices.hpp"
#include "client/nccl/handle.hpp"
#include "client/nccl/settings.hpp"

namespace allsum::nccl {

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
