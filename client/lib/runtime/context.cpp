#include "client/lib/runtime/context.hpp"

#include <algorithm>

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

Context::Context() : control_thread_(net::start_thread("allsum-control", [this] { run(); })) {}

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

void Context::run() {
  std::list<Served> served;
  std::vector<pollfd> entries;
  while (!stopping_) {
    entries = {{doorbell_.fd(), POLLIN, 0}};
    Time due = net::now() + 1h;
    for (Served& each : served) {
      each.first_entry = entries.size();
      each.client.watch(entries);
      each.entries = entries.size() - each.first_entry;
      due = std::min(due, each.due);
    }
    const auto limit = std::chrono::ceil<std::chrono::milliseconds>(std::max<Duration>(due - net::now(), 0s));
    poll(entries.data(), entries.size(), static_cast<int>(limit.count()));

    if (entries[0].revents != 0) {
      doorbell_.clear();
      const std::lock_guard lock(mutex_);
      served.splice(served.end(), arrivals_);
    }
    std::erase_if(served, [&](Served& each) {
      const auto own = std::span(entries).subspan(each.first_entry, each.entries);
      if (net::now() < each.due && std::ranges::none_of(own, &pollfd::revents)) return false;
      const std::optional<Duration> pause = each.client.step(own);
      // All clients fall due at the same moments, since each round polls every descriptor.
      pause ? void(each.due = (net::now() / *pause + 1) * *pause) : each.finished.set_value();
      return !pause;
    });
  }
}

}  // namespace allsum::client
