#include "tests/faults/relay.hpp"

#include <poll.h>
#include <sys/ioctl.h>

#include <algorithm>
#include <cerrno>
#include <cstring>
#include <fstream>

#include "tests/support/process.hpp"
#include "tests/support/raw_connection.hpp"

namespace allsum::test {
namespace {

// For an IPv4 connection within this host. Each line of the table starts "N: LOCAL:PORT REMOTE:PORT STATE
// UNACKED:UNREAD".
bool peer_has_read_all(const net::Fd& socket) {
  const unsigned ours = net::to_endpoint(net::local_address(socket)).port;
  const unsigned theirs = net::to_endpoint(net::peer_address(socket)).port;
  if (int unacknowledged = 0; ioctl(socket.get(), TIOCOUTQ, &unacknowledged) != 0 || unacknowledged > 0)
    return false;
  std::ifstream table("/proc/net/tcp");
  const auto after_colon = [](const std::string& field) {
    return std::strtoul(&field[field.find(':') + 1], nullptr, 16);
  };
  for (std::string number, local, remote, state, queues, rest;
       std::getline(table, rest) && table >> number >> local >> remote >> state >> queues;) {
    if (after_colon(local) == theirs && after_colon(remote) == ours) return after_colon(queues) == 0;
  }
  return false;
}

}  // namespace

Relay::Relay(const std::string& reducer)
    : reducer_(address_of(reducer)),
      listener_(net::listen_on(address_of("127.0.0.1:0"))),
      thread_([this] { run(); }) {}

Relay::~Relay() {
  stopping_ = true;
  shutdown(listener_.get(), SHUT_RD);  // wakes the thread
  thread_.join();
}

std::string Relay::address() const { return net::to_string(net::local_address(listener_)); }

void Relay::hold_answers(int rank, size_t bytes) {
  const std::lock_guard lock(mutex_);
  for (Connection& connection : connections_) {
    if (connection.is_lane && connection.rank == rank) connection.flows[kDown].allowance = bytes;
  }
}

bool Relay::has_held_answers() const {
  const std::lock_guard lock(mutex_);
  return std::ranges::any_of(connections_, [](const Connection& connection) {
    return connection.flows[kDown].allowance == 0 && connection.flows[kDown].unsent.empty() &&
           peer_has_read_all(connection.flows[kUp].from);
  });
}

void Relay::block(const Block& block) {
  const std::lock_guard lock(mutex_);
  blocks_.push_back(block);
}

void Relay::unblock() {
  const std::lock_guard lock(mutex_);
  blocks_.clear();
  accepting_ = true;
  for (Connection& connection : connections_) connection.flows[kDown].allowance = SIZE_MAX;
}

void Relay::flip(const Flip& flip) {
  const std::lock_guard lock(mutex_);
  flip_ = flip;
}

void Relay::flip_on_lane(int rank, Direction direction, size_t offset) {
  wait_until("the lane", [&] {
    const std::lock_guard lock(mutex_);
    for (const Connection& connection : connections_) {
      if (connection.is_lane && connection.rank == rank)
        flip_ = {connection.serial, direction, connection.flows[direction].carried + offset};
    }
    return flip_.has_value();
  });
}

bool Relay::has_flip_pending() const {
  const std::lock_guard lock(mutex_);
  return flip_.has_value();
}

std::vector<std::string> Relay::recording(Direction direction) const {
  const std::lock_guard lock(mutex_);
  return recordings_[direction];
}

void Relay::run() {
  while (!stopping_) {
    std::vector<pollfd> entries = {{accepting_ ? listener_.get() : -1, POLLIN, 0}};
    std::unique_lock lock(mutex_);
    if (accepting_) accept();
    for (Connection& connection : connections_) {
      for (const Direction direction : {kUp, kDown}) {
        if (!is_blocked(connection, direction)) move_bytes(connection, direction);
        const Flow& flow = connection.flows[direction];
        if (is_blocked(connection, direction)) continue;
        if (!flow.unsent.empty()) {
          entries.push_back({connection.flows[1 - direction].from.get(), POLLOUT, 0});
        } else if (!flow.ended && flow.allowance > 0) {
          entries.push_back({flow.from.get(), POLLIN, 0});
        }
      }
    }
    connections_.remove_if([](const Connection& c) { return c.flows[kUp].ended && c.flows[kDown].ended; });
    lock.unlock();
    poll(entries.data(), entries.size(), 10);
  }
}

void Relay::accept() {
  while (net::Fd worker = net::accept_from(listener_)) {
    Connection& connection = connections_.emplace_back();
    connection.serial = accepted_++;
    connection.flows[kUp].from = std::move(worker);
    connection.flows[kDown].from = net::start_connect(reducer_);
    for (auto& recording : recordings_) recording.emplace_back();
  }
}

bool Relay::is_blocked(const Connection& connection, Direction direction) const {
  return connection.rank && std::ranges::any_of(blocks_, [&](const Block& block) {
           return (block.rank == kEveryRank || block.rank == connection.rank) &&
                  block.direction == direction && (connection.is_lane || !block.lanes_only);
         });
}

void Relay::move_bytes(Connection& connection, Direction direction) {
  Flow& flow = connection.flows[direction];
  const int to = connection.flows[1 - direction].from.get();
  if (flow.unsent.empty() && !flow.ended && flow.allowance > 0) {
    std::array<char, 1 << 16> block;
    const ssize_t size = recv(flow.from.get(), block.data(), std::min(block.size(), flow.allowance), 0);
    flow.ended = size == 0 || (size < 0 && errno != EAGAIN);
    if (flow.ended) shutdown(to, SHUT_RDWR);
    if (size <= 0) return;
    flow.unsent.assign(block.data(), static_cast<size_t>(size));
    flow.allowance -= flow.unsent.size();
    if (records_) recordings_[direction][connection.serial] += flow.unsent;
    if (direction == kUp) read_messages(connection, flow.unsent);
    if (flip_ && flip_->connection == connection.serial && flip_->direction == direction &&
        flip_->offset - flow.carried < flow.unsent.size()) {
      char& byte = flow.unsent[flip_->offset - flow.carried];
      byte = static_cast<char>(byte ^ 1 << flip_->bit);
      flip_.reset();
    }
    flow.carried += flow.unsent.size();
  }
  if (flow.unsent.empty() || is_blocked(connection, direction)) return;
  const ssize_t sent = send(to, flow.unsent.data(), flow.unsent.size(), MSG_NOSIGNAL);
  if (sent >= 0 || errno != EAGAIN) flow.unsent.erase(0, static_cast<size_t>(sent));
}

void Relay::read_messages(Connection& connection, std::string_view bytes) {
  while (!bytes.empty() && !connection.is_lane && !connection.messages.room().empty()) {
    const std::span<std::byte> room = connection.messages.room();
    const size_t size = std::min(room.size(), bytes.size());
    std::memcpy(room.data(), bytes.data(), size);
    bytes.remove_prefix(size);
    const std::optional<proto::Message> message = connection.messages.filled(size);
    if (!message) continue;
    if (const auto* join = std::get_if<proto::Join>(&*message)) connection.rank = join->rank;
    if (const auto* attach = std::get_if<proto::Attach>(&*message)) connection.rank = attach->rank;
    if (const auto* heartbeat = std::get_if<proto::Heartbeat>(&*message); heartbeat && heartbeat->closing)
      has_seen_closing_ = true;
    if (std::holds_alternative<proto::ViewAck>(*message)) {
      for (Connection& each : connections_) {
        if (each.rank == connection.rank) each.flows[kDown].allowance = SIZE_MAX;
      }
    }
    connection.is_lane = std::holds_alternative<proto::Attach>(*message);
  }
}

}  // namespace allsum::test
