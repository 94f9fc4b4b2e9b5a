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

IoThread::IoThread(size_t index, const RuntimeSettings& config, CallQueue& call_queue, CommCounters& counters,
                   std::function<void()> on_failure)
    : index_(index),
      settings_(config.settings),
      zero_copy_bytes_(config.socket_tuning.zero_copy_bytes),
      call_queue_(call_queue),
      counters_(counters),
      on_failure_(std::move(on_failure)),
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
  const std::lock_guard lock(lanes_mutex_);
  reset_sockets_
      .clear();  // every rank has closed its lanes of earlier views, so what is sent there reaches nobody
  const OpenLane& open = lanes_.emplace_back(*this, reducer, std::move(stream));
  watch(epoll_, open.stream.socket().get(), EPOLLIN | EPOLLOUT | EPOLLRDHUP, lanes_.size() - 1);
}

void IoThread::close_lanes() {
  const std::lock_guard lock(lanes_mutex_);
  close_lanes_locked();
  take_failure();
}

void IoThread::close_lanes_locked() {
  for (OpenLane& open : lanes_) {
    if (open.zero_copy.recall()) reset_sockets_.push_back({std::move(open.stream), open.zero_copy});
  }
  lanes_.clear();
}

void IoThread::await_zero_copy(Time deadline) {
  const std::lock_guard lock(lanes_mutex_);
  for (ResetSocket& socket : reset_sockets_) socket.zero_copy.await_return(deadline);
  reset_sockets_.clear();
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
      OpenLane& open = lanes_[event.data.u64];
      open.can_write = open.can_write || (event.events & EPOLLOUT) != 0;
      open.can_read = open.can_read || (event.events & ~EPOLLOUT) != 0;
      open.ending = open.ending || (event.events & (EPOLLRDHUP | EPOLLHUP)) != 0;
      // A chunk's answer already proves its delivery, so these only tell whether the kernel copies anyway.
      while ((event.events & EPOLLERR) != 0 && open.zero_copy.take_confirmation()) {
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
  for (OpenLane& open : lanes_) {
    if (open.can_read) read(open);
  }
  call_queue_.exchange(index_, answered_, tasks_, net::now());
  for (const ChunkTask& task : tasks_) {
    if (!lanes_.empty()) lanes_[task.lane / settings_.io_threads].lane.add(task);
  }
  answered_.clear();
  tasks_.clear();

  bool more = false;
  for (OpenLane& open : lanes_) {
    if (open.can_write && open.lane.has_outgoing()) write(open);
    if (open.stream.failed()) {
      report(open.lane.reducer(), open.stream.failure());
    } else {
      more = more || open.can_read || (open.can_write && open.lane.has_outgoing());
    }
  }
  return more;
}

void IoThread::read(OpenLane& open) {
  if (open.stream.failed()) return;
  const std::span<std::byte> room = open.lane.room();
  const size_t bytes = open.stream.read(room);
  // A short read empties the socket, but does not show an end that came with the same event.
  open.can_read = bytes == room.size() || (open.ending && bytes > 0);
  if (const std::optional<proto::Failure> failure = open.lane.received(bytes, answered_))
    failure->is_damage ? open.stream.fail_as_damaged(failure->text) : open.stream.fail(failure->text);
}

void IoThread::write(OpenLane& open) {
  const std::span<const iovec> parts = open.lane.outgoing();
  const uint64_t sends = open.zero_copy.sends();
  open.can_write =
      open.lane.sent(open.stream.write(parts, open.lane.outgoing_is_stable() ? &open.zero_copy : nullptr));
  if (open.zero_copy.sends() != sends) ++counters_.zero_copy_sends;
}

void IoThread::report(size_t reducer, proto::Failure why) {
  const std::lock_guard lock(failure_mutex_);
  if (failure_) return;
  failure_ = LaneFailure{reducer, std::move(why)};
  on_failure_();
}

}  // namespace allsum::client
