#include "client/lib/runtime/io_thread.hpp"

#include <sys/epoll.h>

#include <array>
#include <utility>

#include "common/net/clock.hpp"
#include "common/net/thread.hpp"

namespace allsum::client {
namespace {

constexpr uint64_t kDoorbell = UINT64_MAX;

void watch(const net::Fd& epoll, int fd, uint32_t events, uint64_t tag) {
  epoll_event event{events | EPOLLET, {.u64 = tag}};
  if (!epoll || epoll_ctl(epoll.get(), EPOLL_CTL_ADD, fd, &event) != 0) {
    throw std::system_error(errno, std::generic_category(), "cannot set up epoll");
  }
}

}  // namespace

IoThread::IoThread(size_t index, const RuntimeSettings& config, CallQueue& call_queue, Counters& counters,
                   std::function<void()> on_loss)
    : index_(index),
      settings_(config.settings),
      zero_copy_bytes_(config.socket_tuning.zero_copy_bytes),
      call_queue_(call_queue),
      counters_(counters),
      on_loss_(std::move(on_loss)),
      epoll_(epoll_create1(EPOLL_CLOEXEC)) {
  // Edge-triggered, so each ring is one event and the doorbell never has to be cleared.
  watch(epoll_, doorbell_.fd(), EPOLLIN, kDoorbell);
  net::poll_before_sleeping(epoll_, config.socket_tuning.busy_poll_microseconds);
  thread_ = net::start_thread("allsum-io", [this] { run(); });
}

IoThread::~IoThread() {
  stopping_ = true;
  wake();
  thread_.join();
}

void IoThread::add_lane(size_t reducer, net::Stream stream) {
  const std::lock_guard lock(wires_mutex_);
  loans_.clear();  // every rank has closed its lanes of earlier views, so what is sent there reaches nobody
  const Wire& wire = wires_.emplace_back(*this, reducer, std::move(stream));
  watch(epoll_, wire.stream.socket().get(), EPOLLIN | EPOLLOUT | EPOLLRDHUP, wires_.size() - 1);
}

void IoThread::close_lanes() {
  const std::lock_guard lock(wires_mutex_);
  close_wires();
  take_loss();
}

void IoThread::close_wires() {
  for (Wire& wire : wires_) {
    if (wire.zero_copy.recall()) loans_.push_back({std::move(wire.stream), wire.zero_copy});
  }
  wires_.clear();
}

void IoThread::await_loans(Time deadline) {
  const std::lock_guard lock(wires_mutex_);
  for (Loan& loan : loans_) loan.zero_copy.await_return(deadline);
  loans_.clear();
}

std::optional<IoThread::Loss> IoThread::take_loss() {
  const std::lock_guard lock(loss_mutex_);
  return std::exchange(loss_, std::nullopt);
}

void IoThread::run() {
  std::array<epoll_event, 64> events{};
  for (bool more = false; !stopping_;) {
    const int count = epoll_wait(epoll_.get(), events.data(), events.size(), more ? 0 : -1);
    const std::lock_guard lock(wires_mutex_);
    // An event may be for a lane of an earlier view. Then it only causes a read or write that finds nothing.
    for (const epoll_event& event : std::span(events).first(std::max(count, 0))) {
      if (event.data.u64 >= wires_.size()) continue;
      Wire& wire = wires_[event.data.u64];
      wire.can_write = wire.can_write || (event.events & EPOLLOUT) != 0;
      wire.can_read = wire.can_read || (event.events & ~EPOLLOUT) != 0;
      wire.ending = wire.ending || (event.events & (EPOLLRDHUP | EPOLLHUP)) != 0;
      // A chunk's answer already proves its delivery, so these only tell whether the kernel copies anyway.
      while ((event.events & EPOLLERR) != 0 && wire.zero_copy.take_confirmation()) {
      }
    }
    try {
      more = move_bytes();
    } catch (const std::exception& error) {
      close_wires();
      report(0, {proto::Status::kSystemError, error.what()});
    }
  }
}

bool IoThread::move_bytes() {
  for (Wire& wire : wires_) {
    if (wire.can_read) read(wire);
  }
  call_queue_.exchange(index_, answered_, tasks_, net::now());
  for (const Task& task : tasks_) {
    if (!wires_.empty()) wires_[task.lane / settings_.io_threads].lane.add(task);
  }
  answered_.clear();
  tasks_.clear();

  bool more = false;
  for (Wire& wire : wires_) {
    if (wire.can_write && wire.lane.has_outgoing()) write(wire);
    if (wire.stream.failed()) {
      report(wire.lane.reducer(), wire.stream.failure());
    } else {
      more = more || wire.can_read || (wire.can_write && wire.lane.has_outgoing());
    }
  }
  return more;
}

void IoThread::read(Wire& wire) {
  if (wire.stream.failed()) return;
  const std::span<std::byte> room = wire.lane.room();
  const size_t bytes = wire.stream.read(room);
  // A short read empties the socket, but does not show an end that came with the same event.
  wire.can_read = bytes == room.size() || (wire.ending && bytes > 0);
  if (const std::optional<proto::Failure> failure = wire.lane.received(bytes, answered_))
    failure->is_damage ? wire.stream.fail_as_damaged(failure->text) : wire.stream.fail(failure->text);
}

void IoThread::write(Wire& wire) {
  const std::span<const iovec> parts = wire.lane.outgoing();
  const uint64_t sends = wire.zero_copy.sends();
  wire.can_write =
      wire.lane.sent(wire.stream.write(parts, wire.lane.outgoing_is_lasting() ? &wire.zero_copy : nullptr));
  if (wire.zero_copy.sends() != sends) ++counters_.zero_copy_sends;
}

void IoThread::report(size_t reducer, proto::Failure why) {
  const std::lock_guard lock(loss_mutex_);
  if (loss_) return;
  loss_ = Loss{reducer, std::move(why)};
  on_loss_();
}

}  // namespace allsum::client
