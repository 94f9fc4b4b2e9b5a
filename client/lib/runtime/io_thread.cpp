#include "client/lib/runtime/io_thread.hpp"

#include <array>
#include <utility>

#include "client/lib/runtime/lane_group.hpp"
#include "common/net/clock.hpp"
#include "common/net/socket_tuning.hpp"
#include "common/net/thread.hpp"

namespace allsum::client {

IoThread::IoThread(uint32_t busy_poll_microseconds) : receive_buffer_(2 * WorkerLane::kBatchBytes) {
  epoll_.add(doorbell_.fd(), EPOLLIN, nullptr);
  net::poll_before_sleeping(epoll_.fd(), busy_poll_microseconds);
  thread_ = net::start_thread("allsum-io", [this] { run(); });
}

void IoThread::stop() {
  stopping_ = true;
  wake();
  if (thread_.joinable()) thread_.join();
}

void IoThread::run_task(const std::function<void()>& task) {
  task_ = &task;
  wake();
  std::unique_lock lock(task_mutex_);
  task_done_.wait(lock, [this] { return task_ == nullptr; });
  if (task_error_) std::rethrow_exception(std::exchange(task_error_, nullptr));
}

Duration IoThread::busy_time() const {
  const auto [running, waiting] = times_.read();
  return std::min(running, outside_waits_.load()) + waiting;
}

void IoThread::finish_task() {
  try {
    (*task_)();
  } catch (const std::exception&) {
    task_error_ = std::current_exception();
  }
  std::unique_lock lock(task_mutex_);
  task_ = nullptr;
  lock.unlock();
  task_done_.notify_one();
}

void IoThread::run() {
  std::array<epoll_event, 256> events{};
  times_.follow_this_thread();
  for (bool more = false; !stopping_;) {
    for (const epoll_event& event : epoll_.wait(events, more ? 0 : -1)) {
      if (event.data.ptr != nullptr) *static_cast<uint32_t*>(event.data.ptr) |= event.events;
    }
    const Time woken = net::now();
    if (task_ != nullptr) finish_task();
    more = false;
    for (LaneGroup* group : groups_) more = group->move_bytes() || more;
    outside_waits_.store(outside_waits_.load() + net::now() - woken, std::memory_order_relaxed);
  }
}

}  // namespace allsum::client
