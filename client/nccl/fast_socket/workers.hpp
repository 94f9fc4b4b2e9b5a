// The threads that move large messages. All of a process's connections share them, because NCCL opens a
// connection for each channel and peer. They run while any socket is watched.
#pragma once

#include <functional>
#include <memory>

#include "common/net/fd.hpp"

namespace allsum::nccl {

class Worker;

// Has one worker call `serve` whenever the socket's state changes. `serve` must not throw, and is not called
// again for readiness that it left unused.
class Watch {
 public:
  struct Task;

  Watch(const net::Fd& socket, size_t threads, std::function<void()> serve);
  Watch(const Watch&) = delete;
  Watch& operator=(const Watch&) = delete;
  ~Watch();

  // From any thread: has `serve` called as soon as the socket is readable or writable.
  void poke() const;
  // Once it returns, `serve` is not running and never runs again.
  void stop();

 private:
  int socket_;
  std::shared_ptr<Worker> worker_;
  std::shared_ptr<Task> task_;
};

}  // namespace allsum::nccl
