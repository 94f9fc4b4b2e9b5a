#include "client/lib/runtime/context.hpp"

#include <algorithm>
#include <array>
#include <utility>

#include "common/config/per_process.hpp"
#include "common/net/clock.hpp"
#include "common/net/thread.hpp"

namespace allsum::client {
namespace {

using namespace std::chrono_literals;

constinit config::PerProcess<std::weak_ptr<Context>> current;

}  // namespace

std::shared_ptr<Context> Context::get() {
  const auto known = current.lock();
  std::shared_ptr<Context> context = known->lock();
  if (!context) *known = context = std::make_shared<Context>();
  return context;
}

void Context::stop_current(size_t closed_communicators) {
  const std::shared_ptr<Context> context = std::exchange(*current.lock(), {}).lock();
  if (context && static_cast<size_t>(context.use_count()) <= closed_communicators + 1) context->stop();
}

Context::Context() {
  epoll_.add(doorbell_.fd(), EPOLLIN, this);
  control_thread_ = net::start_thread("allsum-control", [this] { run(); });
}

void Context::stop() {
  stopping_ = true;
  doorbell_.ring();
  if (control_thread_.joinable()) control_thread_.join();
  const std::lock_guard lock(mutex_);
  for (const auto& thread : io_threads_) thread->stop();
}

std::vector<IoThread*> Context::io_threads(size_t count, size_t lanes, uint32_t busy_poll_microseconds) {
  const std::lock_guard lock(mutex_);
  while (io_threads_.size() < count)
    io_threads_.push_back(std::make_unique<IoThread>(busy_poll_microseconds));
  std::vector<IoThread*> threads(count);
  for (size_t i = 0; i < count; ++i) threads[i] = io_threads_[(next_io_thread_ + i) % count].get();
  next_io_thread_ += lanes;
  return threads;
}

std::future<void> Context::serve(Client client) {
  std::unique_lock lock(mutex_);
  std::future<void> finished = arrivals_.emplace_back(Served{std::move(client)}).finished.get_future();
  lock.unlock();
  doorbell_.ring();
  return finished;
}

// With hundreds of reducers and several communicators, heartbeats arrive thousands of times a second. So
// epoll says which client to wake, and only that one's descriptors are polled.
void Context::run() {
  std::list<Served> served;
  std::array<epoll_event, 256> room{};
  while (!stopping_) {
    Time due = net::now() + 1h;
    for (const Served& each : served) due = std::min(due, each.due);
    const auto limit = std::chrono::ceil<std::chrono::milliseconds>(std::max<Duration>(due - net::now(), 0s));
    const std::span<epoll_event> events = epoll_.wait(room, static_cast<int>(limit.count()));

    // Tags are only compared, since a socket can stay in epoll after its client has finished.
    const auto has_event = [&](const void* tag) {
      return std::ranges::any_of(events, [tag](const epoll_event& event) { return event.data.ptr == tag; });
    };
    if (has_event(this)) {
      const std::lock_guard lock(mutex_);
      served.splice(served.end(), arrivals_);
    }
    const Time now = net::now();
    std::erase_if(served, [&](Served& each) { return (now >= each.due || has_event(&each)) && !step(each); });
  }
}

bool Context::step(Served& served) {
  poll(served.entries.data(), served.entries.size(), 0);
  // Ready sockets leave epoll now, since the step may close them or give them to an I/O thread.
  for (const pollfd& entry : served.entries) {
    if (entry.revents != 0) epoll_.remove(entry.fd);
  }
  const std::optional<Duration> pause = served.client.step(served.entries);
  std::vector<pollfd> entries;
  if (pause) served.client.watch(entries);
  rewatch(served, std::move(entries));
  // All clients fall due at the same moments, so that an idle process seldom wakes.
  pause ? void(served.due = (net::now() / *pause + 1) * *pause) : served.finished.set_value();
  return pause.has_value();
}

// A descriptor that the client has dropped is left alone, since its number may be another thread's by now.
// If still open, it wakes this thread once at most. One that epoll misses or has no room for is still polled
// when its client is due.
void Context::rewatch(Served& served, std::vector<pollfd> entries) {
  const std::vector<pollfd> before = std::exchange(served.entries, std::move(entries));
  const std::vector<pollfd>& after = served.entries;
  static_assert(POLLIN == EPOLLIN && POLLOUT == EPOLLOUT);
  for (size_t i = 0; i < after.size(); ++i) {
    const bool is_armed = i < before.size() && before[i].fd == after[i].fd &&
                          before[i].events == after[i].events && before[i].revents == 0;
    if (is_armed) continue;
    epoll_.remove(after[i].fd);
    epoll_.try_add(after[i].fd, after[i].events | EPOLLONESHOT, &served);
  }
}

}  // namespace allsum::client
