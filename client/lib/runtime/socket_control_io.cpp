#include "client/lib/runtime/socket_control_io.hpp"

#include <linux/tcp.h>
#include <netinet/in.h>

#include <algorithm>
#include <utility>

#include "client/lib/runtime/log.hpp"
#include "common/base/text.hpp"
#include "common/net/clock.hpp"
#include "common/net/socket.hpp"

namespace allsum::client {
namespace {

using namespace std::chrono_literals;
using proto::Status;

constexpr Duration kFlushLimit = 300ms;
constexpr Duration kHandoverLimit = 50ms;

}  // namespace

pollfd SocketControlIo::DialledConnection::poll_entry() const {
  if (dial) return dial->poll_entry();
  if (!channel) return {-1, 0, 0};
  return {channel->stream().socket().get(),
          static_cast<short>(POLLIN | (channel->has_unsent() ? POLLOUT : 0)), 0};
}

bool SocketControlIo::DialledConnection::advance_dial() {
  const bool is_due = dial && (is_ready || dial->poll_entry().fd < 0);
  if (!is_due || !dial->advance()) return false;
  channel = dial->take_channel();
  address = dial->address();
  dial.reset();
  return true;
}

SocketControlIo::SocketControlIo(const RuntimeSettings& settings, std::deque<LaneGroup>& lane_groups)
    : settings_(settings),
      lane_groups_(lane_groups),
      controls_(settings.pool.size()),
      parked_(settings.pool.size()),
      retry_states_(settings.pool.size()) {}

void SocketControlIo::watch(std::vector<pollfd>& entries) {
  control_thread_.check();
  // Only real descriptors, since poll() refuses more entries than `ulimit -n`.
  const auto add = [&](DialledConnection& connection) {
    connection.is_ready = false;
    if (connection.poll_entry().fd < 0) return;
    entries.push_back(connection.poll_entry());
    watched_.push_back(&connection);
  };
  watched_.clear();
  std::ranges::for_each(controls_, add);
  std::ranges::for_each(lanes_, add);
}

void SocketControlIo::note_ready(std::span<const pollfd> entries) {
  for (size_t i = 0; i < watched_.size(); ++i) watched_[i]->is_ready = entries[i].revents != 0;
}

bool SocketControlIo::needs_polling() const {
  const auto has_no_socket = [](const DialledConnection& each) {
    return each.dial && each.poll_entry().fd < 0;
  };
  return std::ranges::any_of(controls_, has_no_socket) || std::ranges::any_of(lanes_, has_no_socket) ||
         std::ranges::any_of(lanes_, [](const OpeningLane& lane) { return lane.channel.has_value(); });
}

void SocketControlIo::deliver(Membership& membership) {
  control_thread_.check();
  // Control connections come first, since a reducer's own message explains the end of its lanes better than
  // their errors do.
  for (size_t reducer = 0; reducer < controls_.size(); ++reducer) deliver_control(membership, reducer);
  deliver_lanes(membership);
  for (LaneGroup& group : lane_groups_) {
    const std::optional<LaneGroup::LaneFailure> failure = group.take_failure();
    if (!failure) continue;
    if (failure->why.status == Status::kSystemError) {
      membership.give_up(failure->why);
    } else {
      membership.on_lane_lost(failure->reducer, failure->why);
    }
  }
}

// Any call to `membership` may hang up on this reducer.
void SocketControlIo::deliver_control(Membership& membership, size_t reducer) {
  DialledConnection& control = controls_[reducer];
  if (control.advance_dial())
    membership.on_connected(reducer, net::stays_on_host(control.channel->stream().socket()));
  if (control.dial && control.dial->failure())
    return membership.on_disconnected(reducer, proto::Failure(*control.dial->failure()));
  if (control.dial && control.dial->has_advanced()) membership.on_dial_step(reducer);
  // Bounded, so that a reducer that never stops talking cannot keep this thread from its other duties.
  for (int count = 0; count < 1000 && control.is_ready && control.channel; ++count) {
    const std::optional<proto::Message> message = control.channel->receive();
    if (!message) break;
    membership.on_message(reducer, *message);
  }
  if (!control.channel) return;
  control.channel->flush();
  if (control.channel->stream().failed())
    membership.on_disconnected(reducer, control.channel->stream().failure());
}

void SocketControlIo::deliver_lanes(Membership& membership) {
  // Each handover waits for a round of a busy I/O thread, and all communicators' heartbeats wait with it.
  const Time until = net::now() + kHandoverLimit;
  for (auto next = lanes_.begin(); next != lanes_.end();) {
    const auto place = next++;
    OpeningLane& lane = *place;
    if (lane.advance_dial()) lane.channel->send(lane.attach);
    if (lane.dial) {
      if (lane.dial->failure())
        return membership.on_lane_lost(lane.reducer, proto::Failure(*lane.dial->failure()));
      if (lane.dial->has_advanced()) membership.on_lane_step();
      continue;
    }
    lane.channel->flush();
    net::Stream& stream = lane.channel->stream();
    if (stream.failed()) return membership.on_lane_lost(lane.reducer, stream.failure());
    if (lane.channel->has_unsent() || net::now() > until) continue;
    const proto::LaneId id{static_cast<uint16_t>(lane.reducer), lane.attach.lane};
    lane_groups_[settings_.thread_of(id)].add_lane(id, std::move(stream));
    lanes_.erase(place);
    membership.on_lane_open(id.reducer, round_trip(id.reducer));
  }
}

// The least that the kernel has seen on the control connection, and so without queueing.
Duration SocketControlIo::round_trip(size_t reducer) const {
  tcp_info info{};
  socklen_t size = sizeof info;
  getsockopt(controls_[reducer].poll_entry().fd, IPPROTO_TCP, TCP_INFO, &info, &size);
  return std::chrono::microseconds(std::min(info.tcpi_min_rtt, info.tcpi_rtt));
}

bool SocketControlIo::flush_and_close() {
  control_thread_.check();
  if (!flush_deadline_) flush_deadline_ = net::now() + kFlushLimit;
  for (DialledConnection& control : controls_) {
    if (control.channel) {
      control.channel->flush();
      control.channel->receive();
    }
    if (!control.channel || control.channel->stream().failed() || net::now() >= *flush_deadline_)
      control = {};
  }
  if (std::ranges::any_of(controls_, [](const DialledConnection& each) { return each.channel.has_value(); }))
    return false;
  parked_.clear();
  return true;
}

void SocketControlIo::dial(size_t reducer) {
  controls_[reducer] = {};
  controls_[reducer].dial.emplace(settings_.pool[reducer], settings_.credentials,
                                  std::move(retry_states_[reducer]));
}

void SocketControlIo::hang_up(size_t reducer) {
  if (controls_[reducer].dial) retry_states_[reducer] = controls_[reducer].dial->abandon();
  controls_[reducer] = {};
}

void SocketControlIo::park(size_t reducer) {
  // Two parked connections are enough: the reducer holds either the last one that it has answered, or the
  // latest whose Join has reached it.
  std::vector<net::Channel>& parked = parked_[reducer];
  if (parked.size() == 2) parked.pop_back();
  parked.push_back(std::move(*controls_[reducer].channel));
  controls_[reducer] = {};
}

void SocketControlIo::send(size_t reducer, const proto::Message& message) {
  control_thread_.check();
  controls_[reducer].channel->send(message);
}

void SocketControlIo::open_lane(size_t reducer, const proto::Attach& attach) {
  OpeningLane& lane = lanes_.emplace_back();
  lane.reducer = reducer;
  lane.attach = attach;
  lane.dial.emplace(controls_[reducer].address, settings_.credentials);
}

void SocketControlIo::reset_lanes(const std::vector<bool>& closing) {
  lanes_.remove_if([&](const OpeningLane& lane) { return closing[lane.reducer]; });
  for (LaneGroup& group : lane_groups_) group.reset_lanes(closing);
}

bool SocketControlIo::are_buffers_free() {
  return std::ranges::all_of(lane_groups_, &LaneGroup::are_buffers_free);
}

void SocketControlIo::log(LogLevel level, const std::string& line) {
  client::log(level, cat("rank ", settings_.labels.of(settings_.rank), ": ", line), settings_.logs_info);
}

}  // namespace allsum::client
