// The threads that move large messages. All of a process's connections share them, because NCCL opens a
// connection for each channel and peer. They run while any socket is watched.
#pragma once

#include <functional>
#include <memory>

#include "common/net/fd.hpp"

namespace allsum::nccl {

class HelperThread;

// Has one worker call `serve` whenever the socket's state changes. `serve` must not throw, and is not called
// again for readiness that it left unused.
class SocketWatch {
 public:
  struct Handler;

  SocketWatch(const net::Fd& socket, size_t threads, std::function<void()> serve);
  SocketWatch(const SocketWatch&) = delete;
  SocketWatch& operator=(const SocketWatch&) = delete;
  ~SocketWatch();

  // From any thread: has `serve` called as soon as the socket is readable or writable.
  void wake() const;
  // Once it returns, `serve` is not running and never runs again.
  void stop();

 private:
  int socket_;
  std::shared_ptr<HelperThread> helper_;
  std::shared_ptr<Handler> handler_;
};

}  // namespace allsum::nccl
