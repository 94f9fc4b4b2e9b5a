#pragma once

#include <poll.h>

#include <atomic>
#include <functional>
#include <future>
#include <list>
#include <memory>
#include <mutex>
#include <optional>
#include <span>
#include <thread>
#include <vector>

#include "client/lib/runtime/io_thread.hpp"
#include "common/base/time.hpp"
#include "common/net/epoll.hpp"

namespace allsum::client {

// The threads that all communicators of a process share: one control thread, and the I/O threads. They end
// with the last communicator.
class Context {
 public:
  // A communicator, as the control thread sees it. Neither function may block or throw.
  struct Client {
    // Appends the descriptors to wait for.
    std::function<void(std::vector<pollfd>& entries)> watch;
    // When one of those is ready, and within the time that it last gave. Empty once it has finished.
    std::function<std::optional<Duration>(std::span<const pollfd> entries)> step;
  };

  // This process's, which is started if there is none.
  static std::shared_ptr<Context> get();
  // At exit: joins the threads, which must be gone before OpenSSL's own exit hook runs. They stay if more
  // communicators hold the context than have been closed, since another thread is then creating one.
  static void stop_current(size_t closed_communicators);

  Context();
  ~Context() { stop(); }

  // The first `count` I/O threads, in an order that starts after the `lanes` of the last caller.
  std::vector<IoThread*> io_threads(size_t count, size_t lanes, uint32_t busy_poll_microseconds);
  // The future is ready once the client has finished, and the thread has let go of it.
  std::future<void> serve(Client client);

 private:
  struct Served {
    Client client;
    std::promise<void> finished;
    Time due{};
    std::vector<pollfd> entries;
  };

  void run();
  // False once the client has finished.
  bool step(Served& served);
  void rewatch(Served& served, std::vector<pollfd> entries);
  void stop();

  std::mutex mutex_;
  std::vector<std::unique_ptr<IoThread>> io_threads_;
  size_t next_io_thread_ = 0;
  std::list<Served> arrivals_;
  net::Doorbell doorbell_;
  net::Epoll epoll_;
  std::atomic<bool> stopping_ = false;
  std::thread control_thread_;
};

}  // namespace allsum::client
