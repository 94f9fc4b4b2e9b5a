#pragma once

#include <functional>
#include <list>

#include "common/net/socket.hpp"
#include "server/runtime/event_loop.hpp"

namespace allsum::server {

// Accepts connections and gives each a fiber. A connection is pending until it belongs to a job. Their number
// is bounded, so that they cannot exhaust the reducer. At the bound, the one that has made no progress for
// longest is closed, so that they cannot keep workers out either. It belongs to its loop's thread.
class Acceptor {
 public:
  // Counts one connection as pending, until it is released or the connection's fiber ends.
  class PendingSlot;
  using Serve = std::function<void(net::Fd socket, PendingSlot& slot)>;

  // `reject` gets the connections that arrive while the process is out of descriptors. It must not wait.
  Acceptor(EventLoop& loop, net::Fd listener, size_t capacity, Serve serve,
           std::function<void(net::Fd)> reject);

  // The accepting fiber; it ends after close().
  void run();
  void close();

 private:
  struct PendingConnection {
    int socket;
    Time since;               // its last progress
    bool is_stalled = false;  // it was drained after its time ran out, and had no whole message
    bool evicted = false;
  };

  void admit(net::Fd socket);
  void evict_oldest();

  EventLoop& loop_;
  net::Fd listener_;
  size_t capacity_;
  Serve serve_;
  std::function<void(net::Fd)> reject_;
  std::list<PendingConnection> pending_;
  Waiter* accepting_ = nullptr;
  bool closed_ = false;
};

class Acceptor::PendingSlot {
 public:
  PendingSlot(Acceptor& acceptor, std::list<PendingConnection>::iterator connection)
      : acceptor_(&acceptor), connection_(connection) {}
  PendingSlot(const PendingSlot&) = delete;
  PendingSlot& operator=(const PendingSlot&) = delete;
  ~PendingSlot() { release(); }

  // The handshake has advanced, so the time allowed for the peer's next step starts again.
  void note_progress();
  // The socket is drained and the handshake has not advanced.
  void note_stall();
  void release();

 private:
  Acceptor* acceptor_;
  std::list<PendingConnection>::iterator connection_;
};

}  // namespace allsum::server
