#pragma once

#include <functional>
#include <list>
#include <string>

#include "common/net/socket.hpp"
#include "server/runtime/event_loop.hpp"

namespace allsum::server {

// Accepts connections and gives each a fiber. It holds a bounded number that belong to no job, so strangers
// can neither exhaust the reducer nor keep workers out: when it is full, the one that has dawdled longest is
// closed. It belongs to its loop's thread.
class Acceptor {
 public:
  // A connection's place in the doorway, held until its fiber ends or it is known to belong to a job.
  class PendingSlot;
  using Serve = std::function<void(net::Fd socket, PendingSlot& slot)>;

  // `reject` gets connections that come when the process has no descriptor left to keep them. It must not
  // wait.
  Acceptor(EventLoop& loop, net::Fd listener, size_t capacity, Serve serve,
           std::function<void(net::Fd)> reject);

  // The accepting fiber; it ends after close().
  void run();
  void close();

 private:
  struct PendingConnection {
    int socket;
    Time since;
    bool is_stalled = false;  // it has been heard since its fair chance ended, and had nothing whole to say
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

  // The reducer has had its turn, so from now on it is the guest that keeps it waiting.
  void note_progress();
  // All that the guest has sent is read, and it makes no step.
  void note_stall();
  void release();

 private:
  Acceptor* acceptor_;
  std::list<PendingConnection>::iterator connection_;
};

}  // namespace allsum::server
