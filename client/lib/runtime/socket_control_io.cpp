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

constexpr Duration kLookupPoll = 2ms;
constexpr Duration kFlushLimit = 300ms;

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

SocketControlIo::SocketControlIo(const RuntimeSettings& settings,
                                 std::span<const std::unique_ptr<IoThread>> io_threads)
    : settings_(settings),
      io_threads_(io_threads),
      controls_(settings.pool.size()),
      parked_(settings.pool.size()),
      retry_states_(settings.pool.size()) {}

void SocketControlIo::wait(const Doorbell& doorbell, Duration limit) {
  control_thread_.check();
  std::vector<DialledConnection*> connections;
  connections.reserve(controls_.size() + lanes_.size());
  for (DialledConnection& control : controls_) connections.push_back(&control);
  for (DialledConnection& lane : lanes_) connections.push_back(&lane);
  std::vector<pollfd> entries;
  for (const DialledConnection* connection : connections) {
    entries.push_back(connection->poll_entry());
    if (connection->dial && entries.back().fd < 0) limit = std::min(limit, kLookupPoll);
  }
  entries.push_back({doorbell.fd(), POLLIN, 0});
  poll(entries.data(), entries.size(), static_cast<int>(limit / 1ms));
  if (entries.back().revents != 0) doorbell.clear();
  for (size_t i = 0; i < connections.size(); ++i) connections[i]->is_ready = entries[i].revents != 0;
}

void SocketControlIo::deliver(Membership& membership) {
  control_thread_.check();
  // Control connections come first, since a reducer's own message explains the end of its lanes better than
  // their errors do.
  for (size_t reducer = 0; reducer < controls_.size(); ++reducer) deliver_control(membership, reducer);
  deliver_lanes(membership);
  for (const auto& thread : io_threads_) {
    const std::optional<IoThread::LaneFailure> failure = thread->take_failure();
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
  for (OpeningLane& lane : lanes_) {
    if (lane.advance_dial()) lane.channel->send(lane.spec.attach);
    if (lane.dial) {
      if (lane.dial->failure())
        return membership.on_lane_lost(lane.spec.reducer, proto::Failure(*lane.dial->failure()));
      if (lane.dial->has_advanced()) membership.on_lane_step();
      continue;
    }
    lane.channel->flush();
    net::Stream& stream = lane.channel->stream();
    // Nothing may come before the first chunk, so this only finds out whether the connection has ended.
    if (lane.is_ready && lane.channel->receive()) stream.fail("it broke the protocol");
    if (stream.failed()) return membership.on_lane_lost(lane.spec.reducer, stream.failure());
    if (!lane.channel->has_unsent() && !std::exchange(lane.is_open, true))
      membership.on_lane_open(lane.spec.reducer);
  }
  if (lanes_.empty() || !std::ranges::all_of(lanes_, &OpeningLane::is_open)) return;

  const Duration longest = round_trip();
  for (size_t number = 0; number < lanes_.size(); ++number) {
    io_threads_[number % io_threads_.size()]->add_lane(lanes_[number].spec.reducer,
                                                       std::move(lanes_[number].channel->stream()));
  }
  lanes_.clear();
  membership.on_lanes_open(longest);
}

// The round trip to the farthest reducer in use, without queueing: the least that the kernel has seen on its
// control connection.
Duration SocketControlIo::round_trip() const {
  uint32_t longest = 0;
  for (const OpeningLane& lane : lanes_) {
    tcp_info info{};
    socklen_t size = sizeof info;
    getsockopt(controls_[lane.spec.reducer].poll_entry().fd, IPPROTO_TCP, TCP_INFO, &info, &size);
    longest = std::max(longest, std::min(info.tcpi_min_rtt, info.tcpi_rtt));
  }
  return std::chrono::microseconds(longest);
}

void SocketControlIo::flush_and_close() {
  control_thread_.check();
  const Time deadline = net::now() + kFlushLimit;
  for (DialledConnection& control : controls_) {
    for (; control.channel && !control.channel->stream().failed() && net::now() < deadline;
         control.channel->receive()) {
      pollfd entry = control.poll_entry();
      poll(&entry, 1, 10);
      control.channel->flush();
    }
    control = {};
  }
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

void SocketControlIo::open_lanes(std::span<const LaneSpec> lanes) {
  for (const LaneSpec& spec : lanes) {
    OpeningLane& lane = lanes_.emplace_back();
    lane.spec = spec;
    lane.dial.emplace(controls_[spec.reducer].address, settings_.credentials);
  }
}

void SocketControlIo::close_lanes() {
  lanes_.clear();
  for (const auto& thread : io_threads_) thread->close_lanes();
}

void SocketControlIo::await_buffers() {
  // A longer queue would have held up the heartbeats too, and had this rank taken for dead.
  const Time deadline = net::now() + settings_.silence;
  for (const auto& thread : io_threads_) thread->await_zero_copy(deadline);
}

void SocketControlIo::log(LogLevel level, const std::string& line) {
  client::log(level, cat("rank ", settings_.labels.of(settings_.rank), ": ", line), settings_.logs_info);
}

}  // namespace allsum::client
