#include "client/lib/runtime/socket_control_io.hpp"

#include <linux/tcp.h>
#include <netinet/in.h>

#include <algorithm>
#include <utility>

#include "client/lib/runtime/log.hpp"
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
  if (!dial || !is_ready || !dial->advance()) return false;
  channel = dial->take_channel();
  id = dial->reducer();
  dial.reset();
  return true;
}

SocketControlIo::Slot& SocketControlIo::slot(size_t reducer) {
  if (reducer >= slots_.size()) slots_.resize(reducer + 1);
  return slots_[reducer];
}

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
  std::ranges::for_each(slots_, add, &Slot::control);
  std::ranges::for_each(lanes_, add);
}

void SocketControlIo::note_ready(std::span<const pollfd> entries) {
  for (size_t i = 0; i < watched_.size(); ++i) watched_[i]->is_ready = entries[i].revents != 0;
}

bool SocketControlIo::needs_polling() const {
  const auto has_no_socket = [](const DialledConnection& each) {
    return each.dial && each.poll_entry().fd < 0;
  };
  return !lookups_.empty() || std::ranges::any_of(slots_, has_no_socket, &Slot::control) ||
         std::ranges::any_of(lanes_, has_no_socket) ||
         std::ranges::any_of(lanes_, [](const OpeningLane& lane) { return lane.channel.has_value(); });
}

void SocketControlIo::deliver(Membership& membership) {
  control_thread_.check();
  deliver_lookups(membership);
  // Control connections come first, since a reducer's own message explains the end of its lanes better than
  // their errors do.
  for (size_t reducer = 0; reducer < slots_.size(); ++reducer) deliver_control(membership, reducer);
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

void SocketControlIo::deliver_lookups(Membership& membership) {
  std::erase_if(lookups_, [&](const auto& entry) {
    if (!net::is_done(entry.second)) return false;
    std::vector<std::string> addresses;
    std::string error;
    try {
      for (const net::Address& address : entry.second.get()) addresses.push_back(net::to_string(address));
    } catch (const std::exception& problem) {
      error = problem.what();
    }
    membership.on_addresses(entry.first, addresses, error);
    return true;
  });
}

// Any call to `membership` may hang up on this reducer.
void SocketControlIo::deliver_control(Membership& membership, size_t reducer) {
  DialledConnection& control = slots_[reducer].control;
  if (control.advance_dial())
    membership.on_connected(reducer, control.id, net::stays_on_host(control.channel->stream().socket()));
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
    lane_groups_[call_queue_.thread_of(id)].add_lane(id, std::move(stream));
    lanes_.erase(place);
    membership.on_lane_open(id.reducer, round_trip(id.reducer));
  }
}

// The least that the kernel has seen on the control connection, and so without queueing.
Duration SocketControlIo::round_trip(size_t reducer) const {
  tcp_info info{};
  socklen_t size = sizeof info;
  getsockopt(slots_[reducer].control.poll_entry().fd, IPPROTO_TCP, TCP_INFO, &info, &size);
  return std::chrono::microseconds(std::min(info.tcpi_min_rtt, info.tcpi_rtt));
}

bool SocketControlIo::flush_and_close() {
  control_thread_.check();
  if (!flush_deadline_) flush_deadline_ = net::now() + kFlushLimit;
  bool are_all_closed = true;
  for (Slot& each : slots_) {
    DialledConnection& control = each.control;
    if (control.channel) {
      control.channel->flush();
      control.channel->receive();
    }
    if (!control.channel || control.channel->stream().failed() || net::now() >= *flush_deadline_)
      control = {};
    are_all_closed = are_all_closed && !control.channel;
  }
  if (are_all_closed) slots_.clear();
  return are_all_closed;
}

void SocketControlIo::look_up(size_t source, const std::string& name, Duration max_age) {
  try {
    lookups_[source] = net::look_up(config::parse_endpoint("a reducer's address", name), max_age);
  } catch (const std::exception&) {
    std::promise<std::vector<net::Address>> failed;
    failed.set_exception(std::current_exception());
    lookups_[source] = failed.get_future();
  }
}

void SocketControlIo::dial(size_t reducer, const std::string& address, const std::string& secret) {
  Slot& dialled = slot(reducer);
  dialled.address = net::resolve_numeric(config::parse_endpoint("a reducer's address", address)).at(0);
  dialled.credentials = secret.empty() ? settings_.credentials : settings_.credentials_with(secret);
  dialled.control = {};
  dialled.control.dial.emplace(dialled.address, dialled.credentials);
}

void SocketControlIo::park(size_t reducer) {
  // Two parked connections are enough: the reducer holds either the last one that it has answered, or the
  // latest whose Join has reached it.
  std::vector<net::Channel>& parked = slots_[reducer].parked;
  if (parked.size() == 2) parked.pop_back();
  parked.push_back(std::move(*slots_[reducer].control.channel));
  hang_up(reducer);
}

void SocketControlIo::send(size_t reducer, const proto::Message& message) {
  control_thread_.check();
  slots_[reducer].control.channel->send(message);
}

size_t SocketControlIo::claim_lanes(size_t least, size_t wanted) {
  const auto connected =
      std::ranges::count_if(slots_, [](const Slot& each) { return each.control.channel.has_value(); });
  return lane_claim_.raise(std::max<size_t>(connected, 1), least, wanted);
}

void SocketControlIo::open_lane(size_t reducer, const proto::Attach& attach) {
  OpeningLane& lane = lanes_.emplace_back();
  lane.reducer = reducer;
  lane.attach = attach;
  lane.dial.emplace(slots_[reducer].address, slots_[reducer].credentials);
}

void SocketControlIo::reset_lanes(const std::vector<bool>& closing) {
  lanes_.remove_if([&](const OpeningLane& lane) { return closing[lane.reducer]; });
  for (LaneGroup& group : lane_groups_) group.reset_lanes(closing);
}

bool SocketControlIo::are_buffers_free() {
  return std::ranges::all_of(lane_groups_, &LaneGroup::are_buffers_free);
}

void SocketControlIo::log(LogLevel level, const std::string& line) {
  client::log(settings_, level, line, settings_.logs_info);
}

}  // namespace allsum::client
