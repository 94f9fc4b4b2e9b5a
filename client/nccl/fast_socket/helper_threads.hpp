// Helper threads move large messages over the data sockets. All of a process's connections share them,
// because NCCL opens a connection for each channel and peer. A thread runs while it has a socket to watch.
#pragma once

#include <functional>
#include <memory>

#include "common/net/fd.hpp"

namespace allsum::nccl {

class HelperThread;

// Has one helper thread call `serve` whenever the socket's state changes. The events are edge-triggered, so
// `serve` is not called again for readiness that it left unused. It must not throw.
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
