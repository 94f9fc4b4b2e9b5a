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

IoThread::IoThread(size_t index, const RuntimeSettings& settings, CallQueue& call_queue,
                   CommCounters& counters, std::function<void()> on_failure)
    : index_(index),
      settings_(settings),
      call_queue_(call_queue),
      counters_(counters),
      on_failure_(std::move(on_failure)),
      epoll_(epoll_create1(EPOLL_CLOEXEC)) {
  // Edge-triggered, so each ring is one event and the doorbell never has to be cleared.
  watch(epoll_, doorbell_.fd(), EPOLLIN, kDoorbell);
  net::poll_before_sleeping(epoll_, settings.socket_tuning.busy_poll_microseconds);
  thread_ = net::start_thread("allsum-io", [this] { run(); });
}

IoThread::~IoThread() {
  stopping_ = true;
  wake();
  thread_.join();
}

void IoThread::add_lane(size_t reducer, net::Stream stream) {
  control_thread_.check();
  const std::lock_guard lock(lanes_mutex_);
  recall_ = {};  // every rank has closed its old lanes, so their packets reach nobody
  const OpenLane& connection = lanes_.emplace_back(*this, reducer, std::move(stream));
  watch(epoll_, connection.stream.socket().get(), EPOLLIN | EPOLLOUT | EPOLLRDHUP, lanes_.size() - 1);
}

void IoThread::close_lanes() {
  control_thread_.check();
  const std::lock_guard lock(lanes_mutex_);
  close_lanes_locked();
  take_failure();
}

void IoThread::close_lanes_locked() {
  for (OpenLane& lane : lanes_) recall_.add(lane.zero_copy, std::move(lane.stream).release_socket());
  lanes_.clear();
}

void IoThread::await_zero_copy(Time deadline) {
  control_thread_.check();
  const std::lock_guard lock(lanes_mutex_);
  recall_.wait(deadline);
}

std::optional<IoThread::LaneFailure> IoThread::take_failure() {
  const std::lock_guard lock(failure_mutex_);
  return std::exchange(failure_, std::nullopt);
}

void IoThread::run() {
  std::array<epoll_event, 64> events{};
  for (bool more = false; !stopping_;) {
    const int count = epoll_wait(epoll_.get(), events.data(), events.size(), more ? 0 : -1);
    const std::lock_guard lock(lanes_mutex_);
    // An event may be for a lane of an earlier view. Then it only causes a read or write that finds nothing.
    for (const epoll_event& event : std::span(events).first(std::max(count, 0))) {
      if (event.data.u64 >= lanes_.size()) continue;
      OpenLane& connection = lanes_[event.data.u64];
      connection.can_write = connection.can_write || (event.events & EPOLLOUT) != 0;
      connection.can_read = connection.can_read || (event.events & ~EPOLLOUT) != 0;
      connection.ending = connection.ending || (event.events & (EPOLLRDHUP | EPOLLHUP)) != 0;
      // Zero-copy completions. A chunk's answer already proves its delivery, so they only tell whether the
      // kernel copies anyway.
      while ((event.events & EPOLLERR) != 0 && connection.zero_copy.take_confirmation()) {
      }
    }
    try {
      more = move_bytes();
    } catch (const std::exception& error) {
      close_lanes_locked();
      report(0, {proto::Status::kSystemError, error.what()});
    }
  }
}

bool IoThread::move_bytes() {
  for (OpenLane& connection : lanes_) {
    if (connection.can_read) read(connection);
  }
  call_queue_.exchange(index_, answered_, tasks_, net::now());
  for (const ChunkTask& task : tasks_) {
    if (!lanes_.empty()) lanes_[task.lane / settings_.io_threads].lane.add(task);
  }
  answered_.clear();
  tasks_.clear();

  bool more = false;
  for (OpenLane& connection : lanes_) {
    if (connection.can_write && connection.lane.has_outgoing()) write(connection);
    if (connection.stream.failed()) {
      report(connection.lane.reducer(), connection.stream.failure());
    } else {
      more = more || connection.can_read || (connection.can_write && connection.lane.has_outgoing());
    }
  }
  return more;
}

void IoThread::read(OpenLane& connection) {
  if (connection.stream.failed()) return;
  const std::span<std::byte> room = connection.lane.room();
  const size_t bytes = connection.stream.read(room);
  // A short read empties the socket, but does not show an end that came with the same event.
  connection.can_read = bytes == room.size() || (connection.ending && bytes > 0);
  if (const std::optional<proto::Failure> failure = connection.lane.received(bytes, answered_))
    failure->is_damage ? connection.stream.fail_as_damaged(failure->text)
                       : connection.stream.fail(failure->text);
}

void IoThread::write(OpenLane& connection) {
  const std::span<const iovec> parts = connection.lane.outgoing();
  const uint64_t sends = connection.zero_copy.sends();
  connection.can_write = connection.lane.sent(
      connection.stream.write(parts, connection.lane.outgoing_is_stable() ? &connection.zero_copy : nullptr));
  if (connection.zero_copy.sends() != sends) ++counters_.zero_copy_sends;
}

void IoThread::report(size_t reducer, proto::Failure why) {
  const std::lock_guard lock(failure_mutex_);
  if (failure_) return;
  failure_ = LaneFailure{reducer, std::move(why)};
  on_failure_();
}

}  // namespace allsum::client
