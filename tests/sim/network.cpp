#include "tests/sim/network.hpp"

#include <cstring>

#include "proto/chunk.hpp"
#include "tests/sim/coverage.hpp"

namespace allsum::sim {

void Connection::Pipe::copy_loans() {
  std::erase_if(loans, [this](const Loan& loan) { return loan.start + loan.memory.size() <= taken; });
  for (const Loan& loan : loans) std::ranges::copy(loan.memory, &bytes[loan.start]);
}

Socket& Socket::operator=(Socket&& other) noexcept {
  close(false);
  network_ = other.network_;
  connection_ = std::move(other.connection_);
  incoming_ = other.incoming_;
  failed_ = other.failed_;
  damaged_ = other.damaged_;
  greeted_ = other.greeted_;
  return *this;
}

void Socket::hand_to(Actor& actor) {
  in().reader = &actor;
  actor.wake();
}

void Socket::close(bool abruptly) {
  if (!connection_) return;
  in().reader = nullptr;
  out().loans.clear();
  connection_->is_reset |= abruptly;
  network_->end(*connection_, 1 - incoming_, abruptly);
  connection_.reset();
}

bool Socket::is_cut_off() const {
  const auto& blocked_until = connection_->route->blocked_until;
  return !failed_ && std::max(blocked_until[kToReducer][kControl], blocked_until[kToWorker][kControl]) >
                         network_->clock_.now;
}

size_t Socket::read(std::span<std::byte> into) {
  if (failed_ || into.empty()) return 0;
  Connection::Pipe& pipe = in();
  const Time now = network_->clock_.now;
  const Time open_at = blocked_until();
  for (; open_at <= now && pipe.next_segment < pipe.segments.size(); ++pipe.next_segment) {
    if (pipe.segments[pipe.next_segment].arrival > now) break;
    pipe.arrived = pipe.segments[pipe.next_segment].end;
  }

  size_t bytes = std::min(into.size(), pipe.arrived - pipe.taken);
  if (bytes > 0) {
    bytes = network_->count_down(connection_, incoming_, bytes);
    pipe.copy_loans();
    std::memcpy(into.data(), &pipe.bytes[pipe.taken], bytes);
    if (pipe.flipped_byte - pipe.taken < bytes) {
      into[pipe.flipped_byte - pipe.taken] ^= pipe.flipped_bit;
      ++network_->flips_;
    }
    pipe.taken += bytes;
    if (std::exchange(pipe.writer_waits, false) && out().reader != nullptr) out().reader->wake();
  }
  if (pipe.taken < pipe.arrived) {
    // Messages are read until none is left, so only a lane or a trigger leaves bytes behind.
    if (connection_->layer == kChunks || bytes < into.size()) pipe.reader->wake();
    return bytes;
  }
  const bool has_more = pipe.next_segment < pipe.segments.size();
  const Time next = std::max(open_at, has_more ? pipe.segments[pipe.next_segment].arrival : pipe.ends_at);
  failed_ = bytes == 0 && next <= now;
  if (!failed_) pipe.reader->wake_at(next);
  return bytes;
}

size_t Socket::write(std::span<const iovec> parts, bool zero_copy) {
  Clock& clock = network_->clock_;
  if (connection_->is_reset && std::max(in().ends_at, blocked_until()) <= clock.now) failed_ = true;
  if (failed_) return 0;
  Connection::Pipe& pipe = out();
  const Route& route = *connection_->route;
  const size_t start = pipe.bytes.size();
  const size_t limit =
      connection_->layer == kChunks ? std::max(start, pipe.taken + route.buffer_bytes) : kAny;
  for (const iovec& part : parts) {
    const auto* data = static_cast<const std::byte*>(part.iov_base);
    const std::span memory(data, std::min(part.iov_len, limit - pipe.bytes.size()));
    if (zero_copy && !memory.empty()) pipe.loans.push_back({pipe.bytes.size(), memory});
    pipe.bytes.insert(pipe.bytes.end(), memory.begin(), memory.end());
  }
  const size_t bytes = pipe.bytes.size() - start;
  if (pipe.bytes.size() == limit) {
    pipe.writer_waits = true;
    in().reader->wake_at(connection_->is_reset ? std::max(in().ends_at, blocked_until()) : kNever);
  }
  if (bytes == 0 || pipe.ends_at != kNever) return bytes;

  Time arrival = clock.now + route.latency;
  if (connection_->layer == kChunks && network_->loss_odds_ > 0 &&
      clock.random.one_in(network_->loss_odds_)) {
    arrival += clock.random.one_in(4) ? 200ms : 4 * route.latency;
    ++network_->losses_;
  }
  if (pipe.reader != nullptr) pipe.reader->wake_at(arrival);
  if (clock.random.one_in(4)) {
    pipe.segments.push_back({start + clock.random.below(bytes), arrival});
    arrival += clock.random.up_to(route.latency);
  }
  pipe.segments.push_back({start + bytes, arrival});
  return bytes;
}

void Socket::send(const proto::Message& message) {
  std::vector<std::byte>& bytes = network_->encoded_;
  bytes.clear();
  proto::encode(message, bytes);
  const iovec part{bytes.data(), bytes.size()};
  write({&part, 1});
}

std::optional<proto::Message> Socket::receive(proto::MessageReader& reader) {
  while (const size_t bytes = read(reader.room())) {
    auto message = reader.filled(bytes);
    if (!message) continue;
    const auto* refusal = std::get_if<proto::Refusal>(&*message);
    if (refusal == nullptr || !refusal->is_damage) return message;
    damaged_ = true;
    return std::nullopt;
  }
  using State = proto::MessageReader::State;
  if (reader.state() == State::kMalformed) throw Violation("a message did not survive the codec");
  damaged_ = damaged_ || reader.state() == State::kDamaged;
  return std::nullopt;
}

void Socket::greet() {
  std::byte greeting{};
  const iovec part{&greeting, 1};
  write({&part, 1});
}

bool Socket::is_greeted() {
  std::byte greeting{};
  return greeted_ = greeted_ || read({&greeting, 1}) == 1;
}

SimNetwork::SimNetwork(Clock& clock, size_t workers, size_t reducers, size_t chunk_bytes)
    : clock_(clock), routes_(workers * reducers), listeners_(reducers) {
  Random& random = clock.random;
  const Duration farthest = random.pick<Duration>({20us, 200us, 3ms});
  const size_t frame = proto::kHeaderBytes + chunk_bytes;
  for (Route& route : routes_) {
    route.latency = 5us + random.up_to(farthest);
    route.buffer_bytes = random.between(frame / 2, frame * random.pick({2, 8, 64}));
  }
}

Socket SimNetwork::dial(size_t worker, size_t reducer, Layer layer, Actor& owner) {
  const auto connection = std::make_shared<Connection>(
      Connection{connections_++, worker, reducer, &route(worker, reducer), layer});
  for (Connection::Pipe& pipe : connection->pipes) {
    pipe.bytes.reserve(1000);
    pipe.segments.reserve(32);
  }
  Socket socket(*this, connection, kToWorker);
  connection->pipes[kToWorker].reader = &owner;
  listeners_[reducer](Socket(*this, connection, kToReducer));
  socket.greet();
  return socket;
}

void SimNetwork::block(size_t worker, size_t reducer, size_t direction, Layer from, Duration length) {
  for (const size_t way : {kToReducer, kToWorker}) {
    if (direction != kAny && direction != way) continue;
    for (Time& until : std::span(route(worker, reducer).blocked_until[way]).subspan(from)) {
      until = std::max(until, clock_.now + length);
    }
  }
}

void SimNetwork::reset(Connection& connection) {
  connection.is_reset = true;
  for (const size_t direction : {kToReducer, kToWorker}) {
    connection.pipes[direction].arrived = connection.pipes[direction].taken;
    end(connection, direction, true);
  }
}

void SimNetwork::flip_a_bit(const TriggerPoint& place) {
  Connection::Pipe& pipe = place.connection->pipes[place.direction];
  pipe.flipped_byte = std::max<size_t>(pipe.taken, 1);  // the first stands for the handshake
  pipe.flipped_bit = std::byte{1} << clock_.random.below(8);
}

void SimNetwork::end(Connection& connection, size_t direction, bool abruptly) {
  Connection::Pipe& pipe = connection.pipes[direction];
  if (abruptly) pipe.segments.resize(pipe.next_segment);
  pipe.ends_at = std::min(pipe.ends_at, clock_.now + connection.route->latency);
  if (pipe.reader != nullptr) pipe.reader->wake_at(pipe.ends_at);
}

void SimNetwork::set_trigger(const ByteTrigger& trigger, Actor& watcher) {
  trigger_ = trigger;
  watcher_ = &watcher;
}

size_t SimNetwork::count_down(const std::shared_ptr<Connection>& connection, Direction direction,
                              size_t bytes) {
  if (fired_at_.connection) return 0;
  if (!trigger_) return bytes;
  const auto matches = [](size_t wanted, size_t actual) { return wanted == kAny || wanted == actual; };
  if (trigger_->chunks == (connection->layer != kChunks) ||
      !matches(trigger_->connection, connection->serial) || !matches(trigger_->worker, connection->worker) ||
      !matches(trigger_->reducer, connection->reducer) || !matches(trigger_->direction, direction)) {
    return bytes;
  }
  bytes = std::min(bytes, trigger_->bytes);
  trigger_->bytes -= bytes;
  if (trigger_->bytes == 0) {
    trigger_.reset();
    fired_at_ = {connection, direction};
    watcher_->wake();
  }
  return bytes;
}

}  // namespace allsum::sim
