#include "client/lib/runtime/lane_group.hpp"

#include <utility>

#include "common/net/clock.hpp"

namespace allsum::client {

void LaneGroup::add_lane(proto::LaneId id, net::Stream stream) {
  thread_.run_task([&] {
    thread_.groups().reserve(thread_.groups().size() + 1);
    OpenLane& open = lanes_.try_emplace(id, *this, id.reducer, std::move(stream)).first->second;
    if (lanes_.size() == 1) thread_.groups().push_back(this);
    thread_.epoll().add(open.stream.socket().get(), EPOLLIN | EPOLLOUT | EPOLLRDHUP, &open.events);
  });
}

void LaneGroup::reset_lanes(const std::vector<bool>& closing) {
  recall_.is_done();  // closes the sockets that earlier views left
  if (lanes_.empty()) return;
  thread_.run_task([&] {
    for (auto next = lanes_.begin(); next != lanes_.end();) {
      auto& [id, open] = *next;
      if (!closing[id.reducer]) {
        open.lane.fence();
        ++next;
        continue;
      }
      thread_.epoll().remove(open.stream.socket().get());
      recall_.add(open.zero_copy, std::move(open.stream).release_socket());
      next = lanes_.erase(next);
    }
    if (lanes_.empty()) std::erase(thread_.groups(), this);
    if (!is_broken_) take_failure();  // a lane that stays reports its failure again
  });
}

std::optional<LaneGroup::LaneFailure> LaneGroup::take_failure() {
  const std::lock_guard lock(failure_mutex_);
  return std::exchange(failure_, std::nullopt);
}

bool LaneGroup::move_bytes() try {
  if (is_broken_) return false;
  for (auto& [id, open] : lanes_) {
    if (open.can_read()) read(open);
  }
  if (has_tasks_.exchange(false) || !answers_.empty()) exchange();

  bool more = false;
  for (auto& [id, open] : lanes_) {
    if (open.can_write()) write(open, net::now());
    if (open.stream.failed()) report(id.reducer, open.stream.failure());
    more = more || open.can_read() || open.can_write();
  }
  return more;
} catch (const std::exception& error) {
  is_broken_ = true;
  take_failure();
  report(0, {proto::Status::kSystemError, error.what()});
  return false;
}

void LaneGroup::exchange() {
  call_queue_.exchange(index_, answers_, tasks_, net::now());
  for (const ChunkTask& task : tasks_) lanes_.at(task.lane).lane.add(task);
  answers_.clear();
  tasks_.clear();
}

void LaneGroup::read(OpenLane& open) {
  // Zero-copy completions. A chunk's answer already proves its delivery, so they only tell whether the kernel
  // copies anyway.
  while ((open.events & EPOLLERR) != 0 && open.zero_copy.take_confirmation()) {
  }
  const std::span<std::byte> room = open.lane.room(thread_.receive_buffer());
  const size_t bytes = open.stream.read(room);
  // A short read empties the socket, but does not show an end that came with the same event.
  const bool is_ending = (open.events & (EPOLLRDHUP | EPOLLHUP)) != 0;
  if (bytes < room.size() && !is_ending) open.events &= EPOLLOUT;
  if (const std::optional<proto::Failure> failure = open.lane.received(bytes, answers_))
    failure->is_damage ? open.stream.fail_as_damaged(failure->text) : open.stream.fail(failure->text);
}

void LaneGroup::write(OpenLane& open, Time now) {
  const std::span<const iovec> parts = open.lane.outgoing(now);
  const uint64_t sends = open.zero_copy.sends();
  if (!open.lane.sent(open.stream.write(parts, open.lane.outgoing_is_stable() ? &open.zero_copy : nullptr)))
    open.events &= ~EPOLLOUT;
  if (open.zero_copy.sends() != sends) ++counters_.zero_copy_sends;
}

void LaneGroup::report(size_t reducer, proto::Failure why) {
  std::unique_lock lock(failure_mutex_);
  if (failure_) return;
  failure_ = LaneFailure{reducer, std::move(why)};
  lock.unlock();
  call_queue_.wake_control();
}

}  // namespace allsum::client
