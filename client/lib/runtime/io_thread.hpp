#pragma once

#include <atomic>
#include <condition_variable>
#include <exception>
#include <functional>
#include <mutex>
#include <span>
#include <thread>
#include <vector>

#include "common/net/doorbell.hpp"
#include "common/net/epoll.hpp"
#include "common/net/thread_times.hpp"

namespace allsum::client {

class LaneGroup;

// Serves one LaneGroup of each communicator. Unless ranks combine, no other kind of thread touches users'
// buffers.
class IoThread {
 public:
  explicit IoThread(uint32_t busy_poll_microseconds);
  ~IoThread() { stop(); }

  void wake() const { doorbell_.ring(); }
  // For the control thread: runs `task` on this one, between two rounds of I/O, and waits for it.
  void run_task(const std::function<void()>& task);
  void stop();
  // How long it has had work to do. Busy polling does not count.
  Duration busy_time() const;

  // For tasks. A socket's tag is the uint32_t in which its events gather.
  std::vector<LaneGroup*>& groups() { return groups_; }
  const net::Epoll& epoll() const { return epoll_; }
  // For its lanes, one read at a time.
  std::span<std::byte> receive_buffer() { return receive_buffer_; }

 private:
  void run();
  void finish_task();

  net::Doorbell doorbell_;
  net::Epoll epoll_;
  std::vector<LaneGroup*> groups_;
  std::vector<std::byte> receive_buffer_;
  std::mutex task_mutex_;
  std::condition_variable task_done_;
  std::atomic<const std::function<void()>*> task_ = nullptr;
  std::exception_ptr task_error_;
  std::atomic<bool> stopping_ = false;
  net::ThreadTimes times_;
  std::atomic<Duration> outside_waits_{};
  std::thread thread_;
};

}  // namespace allsum::client
