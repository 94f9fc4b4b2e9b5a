// Boost.Fiber on epoll, with Boost.Asio as the queue for other threads, behind an interface that keeps both
// out of every other file.
#pragma once

#include <functional>
#include <memory>

#include "common/base/thread_checker.hpp"
#include "common/base/time.hpp"
#include "common/net/fd.hpp"

namespace allsum::server {

inline constexpr Time kNever = Time::max();

// A thread that runs fibers and sleeps in the kernel when none is ready. Its fibers never run at the same
// time, so what they share needs no lock. A fiber must not wait inside a catch block: Boost 1.81 would mix up
// two fibers' exceptions.
class EventLoop {
 public:
  explicit EventLoop(const char* name);
  ~EventLoop();

  // From any thread. Fibers start in the order of these calls. An exception ends only its own fiber.
  void spawn(std::function<void()> body);
  // From another thread: fails every wait, and returns when all fibers have ended.
  void stop();

  // Lets this thread's other fibers and its I/O have a turn.
  static void yield();

  // Owned by the loop's thread, for classes that only its fibers may use.
  const ThreadChecker& thread() const;

 private:
  friend class Waiter;
  struct State;
  std::unique_ptr<State> state_;
};

// How one fiber waits for a socket, a time, or a wake-up from another fiber of its loop.
class Waiter {
 public:
  explicit Waiter(EventLoop& loop);
  // The socket must outlive this.
  Waiter(EventLoop& loop, const net::Fd& socket);
  ~Waiter();

  // What the socket may be ready for. The fiber clears one only when a call has just found otherwise, since
  // nothing but a new event sets it again.
  bool readable = true;
  bool writable = true;
  bool is_ending = false;  // the peer has closed its side

  // Waits until a cleared flag is set, wake() is or has been called, or the deadline passes. False at the
  // deadline and when the loop is stopping.
  bool wait(Time deadline = kNever);
  void wake();
  // Waits for the whole time, even if wake() is called. False when the loop is stopping.
  bool sleep(Duration time);
  bool stopping() const;
  // For the loop.
  void on_events(uint32_t events);

 private:
  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace allsum::server
