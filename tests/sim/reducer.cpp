#include "tests/sim/reducer.hpp"

#include "server/core/lane_stats.hpp"

namespace allsum::sim {
namespace {

constexpr Duration kLingerLimit = 10s;
constexpr Duration kDrainLimit = 5s;
constexpr Duration kSlowLag = 40ms;

void discard_input(Socket& socket) {
  std::array<std::byte, 4096> discarded;
  while (socket.read(discarded) > 0) {
  }
}

}  // namespace

SimReducer::SimReducer(Simulation& sim, size_t index)
    : sim_(sim),
      index_(index),
      limits_(sim.scenario.limits[index]),
      control_(sim.clock, sim.some_lag(), [this] { run_control(); }),
      lane_thread_(sim.clock, index == sim.scenario.slow_reducer ? kSlowLag : sim.some_lag(),
                   [this] { run_lanes(); }) {
  start();
  sim.network.listen(index, [this](Socket socket) {
    if (is_up() && drained_by_ == kNever)
      connections_.emplace_back(std::move(socket)).socket.hand_to(control_);
  });
}

void SimReducer::start() {
  id_ = sim_.clock.random.next() | 1;
  registry_.emplace(static_cast<ControlIo&>(*this), limits_, id_);
}

void SimReducer::kill(Duration outage) {
  registry_.reset();
  const bool abruptly = sim_.clock.random.one_in(2);
  for (AcceptedConnection& connection : connections_) connection.socket.close(abruptly);
  for (Lingering& each : lingering_) each.socket.close(abruptly);
  connections_.clear();
  lingering_.clear();
  drained_by_ = kNever;
  starts_at_ = sim_.clock.now + outage;
  freeze(outage);
}

void SimReducer::drain(Duration outage) {
  if (!is_up()) return;
  drained_by_ = sim_.clock.now + kDrainLimit;
  outage_after_drain_ = outage;
  registry_->drain();
  control_.wake();
}

void SimReducer::freeze(Duration length) {
  for (Actor* actor : {&control_, &lane_thread_})
    actor->freeze_until(std::max(starts_at_, sim_.clock.now + length));
}

void SimReducer::run_control() {
  if (!is_up()) start();
  const Time real = sim_.clock.now;
  const Time now = awake_.at(real);
  for (AcceptedConnection& connection : connections_) serve(connection, now);
  if (real >= tick_due_) {
    registry_->tick(now);
    tick_due_ = real + sim_.tick;
  }
  connections_.remove_if([this](AcceptedConnection& connection) {
    if (connection.socket && !connection.dismissed && !connection.socket.failed()) return false;
    registry_->on_closed(connection);
    return true;
  });
  lingering_.remove_if([real](Lingering& each) {
    discard_input(each.socket);
    return each.socket.failed() || real > each.until;
  });
  if (drained_by_ != kNever && (registry_->jobs() == 0 || real > drained_by_))
    return kill(outage_after_drain_);
  if (registry_->jobs() > 0) control_.wake_at(tick_due_);
}

void SimReducer::serve(AcceptedConnection& connection, Time now) {
  if (!connection.socket.is_greeted()) return;
  connection.socket.connection().reducer_id = id_;
  if (!std::exchange(connection.answered, true)) connection.socket.greet();
  if (connection.socket.is_damaged()) return discard_input(connection.socket);
  while (!connection.dismissed) {
    const std::optional<proto::Message> message = connection.socket.receive(connection.reader);
    if (connection.socket.is_damaged()) {
      connection.send(proto::Refusal{proto::Status::kRefused, std::string(proto::kHeaderBytes, '.'), true});
      return control_.wake();
    }
    if (!message) return;
    if (const auto* request = std::get_if<proto::Attach>(&*message))
      return attach(std::move(connection.socket), *request);
    if (std::exchange(connection.joined, true)) {
      registry_->on_message(connection, *message, now);
    } else {
      registry_->on_join(connection, std::get<proto::Join>(*message), now);
    }
  }
}

void SimReducer::attach(Socket socket, const proto::Attach& attach) {
  socket.connection().layer = kChunks;
  const auto found = sessions_.find(attach.session);
  if (found == sessions_.end()) return linger(std::move(socket));
  Socket& place = std::next(found->second.begin(), attach.lane)->sockets.at(attach.rank);
  if (place) throw Violation("a rank attached to one lane twice");
  place = std::move(socket);
  place.hand_to(lane_thread_);
}

void SimReducer::linger(Socket socket) {
  socket.hand_to(control_);
  lingering_.push_back({std::move(socket), sim_.clock.now + kLingerLimit});
}

void SimReducer::run_lanes() {
  for (auto& [session, lanes] : sessions_) {
    for (ServedLane& served : lanes) {
      const size_t first = sim_.clock.random.below(served.sockets.size());
      for (size_t offset = 0; offset < served.sockets.size(); ++offset) {
        const size_t rank = (first + offset) % served.sockets.size();
        Socket& socket = served.sockets[rank];
        if (socket && !socket.failed() && serve_rank(served.lane, rank, socket)) lane_thread_.wake();
      }
    }
  }
}

// True if there may be more to do that no socket will announce.
bool SimReducer::serve_rank(server::ReducerLane& lane, size_t rank, Socket& socket) {
  if (lane.room(rank).empty()) ++sim_.coverage[path("reads held back by a full buffer")];
  if (const size_t bytes = socket.read(lane.room(rank))) lane.received(rank, bytes);
  bool more = lane.advance();
  if (lane.has_outgoing(rank)) {
    std::array<iovec, 8> parts;
    const size_t bytes = socket.write(lane.outgoing(rank, parts));
    lane.sent(rank, bytes);
    more = more || (bytes > 0 && lane.has_outgoing(rank));
  }
  if (socket.failed()) lane.drop(rank);
  return lane.advance() || more;
}

uint64_t SimReducer::open_session(const server::Grant& grant,
                                  const std::shared_ptr<server::JobStats>& /*stats*/) {
  const uint64_t session = sim_.clock.random.next() | 1;
  widen_session(session, grant);
  return session;
}

void SimReducer::widen_session(uint64_t session, const server::Grant& grant) {
  while (sessions_[session].size() < grant.lanes) sessions_[session].emplace_back(grant.shape, traffic_);
}

void SimReducer::retire_session(uint64_t session) {
  for (ServedLane& served : sessions_.at(session)) {
    for (Socket& socket : served.sockets) {
      if (socket) linger(std::move(socket));
    }
  }
  sessions_.erase(session);
}

uint32_t SimReducer::attached(uint64_t session) const {
  uint32_t count = 0;
  for (const ServedLane& served : sessions_.at(session))
    count += std::ranges::count_if(served.sockets, &Socket::operator bool);
  return count;
}

proto::Ranks SimReducer::awaited(uint64_t session, uint64_t chunk) {
  for (const ServedLane& served : sessions_.at(session)) {
    const auto holds_chunk = [chunk](const proto::ChunkReader& part) {
      return part.state() == proto::ChunkReader::State::kReady && part.header().chunk == chunk;
    };
    if (std::ranges::any_of(served.lane.inputs(), holds_chunk))
      return server::incomplete_ranks(served.lane.inputs());
  }
  return {};
}

void SimReducer::log(LogLevel /*level*/, const std::string& line) {
  sim_.trace("reducer ", index_, ": ", line);
}

}  // namespace allsum::sim
