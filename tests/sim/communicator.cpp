#include "tests/sim/communicator.hpp"

namespace allsum::sim {
namespace {

using proto::Status;

const proto::Failure kClosed{Status::kPoolLost, "the connection was closed"};
const proto::Failure kDamaged{Status::kPoolLost, "a message had a bad checksum", true};

}  // namespace

SimCommunicator::SimCommunicator(Simulation& sim, size_t index, client::CoreSettings settings, Actor& program)
    : sim_(sim),
      index_(index),
      spec_(sim.scenario.workers[index]),
      settings_(std::move(settings)),
      program_(program),
      control_(sim.clock, sim.some_lag(), [this] { run_control(); }),
      call_queue_(settings_, {[this](size_t thread) { io_threads_[thread]->wake(); },
                              [this] { control_.wake(); }, [this] { program_.wake(); }}),
      membership_(settings_, call_queue_, counters_, *this, awake_.at(sim.clock.now)) {
  for (size_t thread = 0; thread < settings_.io_threads; ++thread) {
    io_threads_.push_back(
        std::make_unique<Actor>(sim.clock, sim.some_lag(), [this, thread] { run_io(thread); }));
  }
  if (sim.clock.random.one_in(2))
    receive_buffer_.resize(4 * proto::ChunkReader::largest_frame(settings_.chunk_bytes));
  control_.wake_at(spec_.starts_at);
}

uint64_t SimCommunicator::post(const proto::Call& call, Buffers& buffers) {
  if (call_queue_.finished_calls() == call_queue_.posted_calls()) moved_at_ = sim_.clock.now;
  return call_queue_.post(call, buffers.in(), buffers.out());
}

void SimCommunicator::close() {
  if (stop_request_ == StopRequest::kNone) stop_request_ = StopRequest::kClose;
  control_.wake();
}

void SimCommunicator::abort() {
  stop_request_ = StopRequest::kAbort;
  control_.wake();
}

void SimCommunicator::drop_sockets() {
  for (auto& [slot, control] : controls_) control.socket.close(sim_.clock.random.one_in(2));
  for (auto& [id, open] : lanes_) open.socket.close(sim_.clock.random.one_in(2));
  openings_.clear();
  parked_.clear();
}

void SimCommunicator::freeze_until(Time until) {
  control_.freeze_until(std::max(until, spec_.starts_at));
  for (const auto& thread : io_threads_) thread->freeze_until(until);
}

void SimCommunicator::change_weights() {
  proto::Weights weights(controls_.size());
  for (uint8_t& weight : weights)
    weight = sim_.clock.random.pick<uint8_t>({0, 1, 32, 85, proto::kFullWeight});
  call_queue_.set_balance({weights, sim_.clock.random.pick<uint16_t>({1, 40, proto::kLinkCapacity, 1000})});
  has_changed_weights_ = true;
}

void SimCommunicator::grow() {
  grows_ = true;
  control_.wake();
}

void SimCommunicator::add_to_coverage() const {
  Coverage& coverage = sim_.coverage;
  coverage[path("reducers taken out")] += counters_.failovers;
  coverage[path("reducers taken back")] += counters_.rejoins;
  coverage[path("chunks replayed")] += counters_.chunks_replayed;
  coverage[path("chunks replayed under drifting arithmetic")] +=
      sim_.scenario.drifts ? counters_.chunks_replayed.load() : 0;
  coverage[path("partial chunks dropped")] += counters_.partial_chunks_dropped;
  coverage[path("zero bytes skipped")] += counters_.zero_bytes_skipped;
}

// ---- The control thread ----

void SimCommunicator::run_control() {
  if (membership_.has_ended()) return;
  const bool had_started = membership_.has_started();
  membership_.set_time(awake_.at(sim_.clock.now));
  deliver_lookups();
  for (const auto& [slot, control] : controls_) deliver_control(slot);
  deliver_lanes();
  if (grows_) deliver_growth();
  if (const auto lost = std::exchange(lost_lane_, std::nullopt))
    membership_.on_lane_lost(lost->first, lost->second);
  if (stop_request_ == StopRequest::kClose) membership_.close();
  if (stop_request_ == StopRequest::kAbort)
    membership_.give_up({Status::kAborted, "the communicator was aborted"});
  if (!membership_.is_running() && !membership_.has_ended() && last_view_ack_.view.departed.empty() &&
      call_queue_.progress().first_missing != last_view_ack_.first_missing &&
      last_view_ack_.view.epoch() == call_queue_.epoch())
    throw Violation(cat("rank ", settings_.rank, " took a result between entering a view and starting it"));
  membership_.tick();
  if (membership_.has_started() != had_started) {
    program_.wake();
    if (!settings_.is_joiner && ++sim_.ranks_started == settings_.world_size)
      sim_.on_moment(Moment::kAllStarted);
  }
  if (call_queue_.has_failed()) failed_at_ = std::min(failed_at_, sim_.clock.now);
  if (!membership_.has_ended()) return control_.wake_at(sim_.clock.now + sim_.tick);
  sim_.trace("worker ", index_, " ends: ", roster().ending().value().text);
  controls_.clear();
  parked_.clear();
}

// "pool" stands for the dedicated reducers that are up, in any order, and now and then for one that is not.
// Each even one has two addresses. An own reducer's port is its number.
std::vector<std::string> SimCommunicator::addresses_of(const std::string& name) {
  if (const size_t colon = name.find(':'); colon != std::string::npos) return {"r" + name.substr(colon + 1)};
  if (name != "pool") return {name};
  Random& random = sim_.clock.random;
  std::vector<std::string> addresses;
  for (size_t reducer = 0; reducer < sim_.scenario.dedicated(); ++reducer) {
    if (!sim_.is_up(reducer) && !random.one_in(4)) continue;
    for (size_t alias = reducer % 2; alias < 2; ++alias)
      addresses.insert(addresses.begin() + static_cast<ptrdiff_t>(random.below(addresses.size() + 1)),
                       cat("r", reducer, "-", alias));
  }
  return addresses;
}

void SimCommunicator::deliver_lookups() {
  for (const auto& [source, name] : std::exchange(lookups_, {}))
    membership_.on_addresses(source, addresses_of(name), "no such name");
}

// Any call to `membership_` may hang up on this reducer.
void SimCommunicator::deliver_control(size_t reducer) {
  Control& control = controls_[reducer];
  if (control.socket && !control.is_up && control.socket.is_greeted()) {
    control.is_up = true;
    membership_.on_connected(reducer, control.socket.connection().reducer_id,
                             sim_.scenario.is_colocated(control.machine, spec_.settings.rank));
    if (!control.is_up) ++sim_.coverage[path("second addresses of a reducer")];
  }
  while (control.is_up) {
    const std::optional<proto::Message> message = control.socket.receive(control.reader);
    if (!message) break;
    if (std::holds_alternative<proto::OwnReducers>(*message)) ++sim_.coverage[path("own reducers announced")];
    membership_.on_message(reducer, *message);
  }
  if (control.socket && control.socket.is_damaged()) return membership_.on_disconnected(reducer, kDamaged);
  if (control.socket && control.socket.failed()) membership_.on_disconnected(reducer, kClosed);
}

void SimCommunicator::deliver_lanes() {
  for (size_t i = 0; i < openings_.size();) {
    OpeningLane& lane = openings_[i];
    const bool is_open = lane.socket.is_greeted();
    if (lane.socket.failed()) return membership_.on_lane_lost(lane.reducer, kClosed);
    if (!is_open) {
      ++i;
      continue;
    }
    lane.socket.send(lane.attach);
    const proto::LaneId id{static_cast<uint16_t>(lane.reducer), lane.attach.lane};
    const Duration round_trip = 2 * lane.socket.connection().route->latency;
    lane.socket.hand_to(*io_threads_[call_queue_.thread_of(id)]);
    if (!lanes_.try_emplace(id, *this, std::move(lane)).second) throw Violation("a lane was opened twice");
    openings_.erase(openings_.begin() + static_cast<ptrdiff_t>(i));
    membership_.on_lane_open(id.reducer, round_trip);
  }
}

void SimCommunicator::deliver_growth() {
  const auto control = std::ranges::find_if(controls_, [](const auto& entry) { return entry.second.is_up; });
  if (control == controls_.end() || !membership_.is_running() || !roster().departed().empty()) return;
  grows_ = false;
  proto::View view = last_view_ack_.view;
  view.lanes = sim_.clock.random.between(view.lanes, 4);
  view.window = sim_.clock.random.between(view.window, settings_.most_window);
  if (settings_.rank == 0) {
    const auto chunk_bytes =
        8 * sim_.clock.random.between(settings_.least_chunk_bytes / 8, settings_.chunk_bytes / 8);
    view.resize = {view.resize.count + 1, call_queue_.progress().calls_begun + 1,
                   static_cast<uint32_t>(chunk_bytes),
                   static_cast<uint16_t>(sim_.clock.random.between(1, 6))};
  }
  membership_.on_message(control->first, proto::NewView{view});
}

void SimCommunicator::look_up(size_t source, const std::string& name, Duration /*max_age*/) {
  lookups_[source] = name;
  control_.wake();
}

void SimCommunicator::dial(size_t reducer, const std::string& address, const std::string& secret) {
  const size_t machine = std::stoul(address.substr(1));
  if (secret.empty() != (machine < sim_.scenario.dedicated()))
    throw Violation("a reducer was dialled with the wrong token");
  if (!controls_.contains(reducer) && membership_.has_started() && secret.empty())
    ++sim_.coverage[path("reducers found by a later lookup")];
  controls_[reducer] = {.socket = sim_.network.dial(index_, machine, kControl, control_), .machine = machine};
}

void SimCommunicator::hang_up(size_t reducer) {
  controls_[reducer].socket.close(sim_.clock.random.one_in(2));
  controls_[reducer].is_up = false;
}

void SimCommunicator::park(size_t reducer) {
  if (parked_[reducer].size() == 2) parked_[reducer].pop_back();
  parked_[reducer].push_back(std::move(controls_[reducer].socket));
  controls_[reducer].is_up = false;
}

void SimCommunicator::send(size_t reducer, const proto::Message& message) {
  if (!controls_[reducer].is_up) throw Violation("a message was sent where there is no connection");
  if (const auto* view_ack = std::get_if<proto::ViewAck>(&message)) {
    const proto::View& view = view_ack->view;
    if (membership_.has_started()) note_view(view);
    last_view_ack_ = *view_ack;
    if (sim_.verbose) {
      std::string entries;
      for (const proto::View::Entry& entry : view.entries)
        entries += cat(" ", entry.reducer % 1000, ":", entry.toggles, ".", entry.retries);
      sim_.trace("worker ", index_, " tells reducer ", controls_[reducer].machine, ": view", entries,
                 ", era ", view.era, ", lanes ", view.lanes, ", window ", view.window, ", first missing ",
                 view_ack->first_missing, ", generation ", settings_.generation, ", departed ",
                 proto::RankLabels().format(view.departed), ", ended ", view.ended.size());
    }
  }
  controls_[reducer].socket.send(message);
}

void SimCommunicator::note_view(const proto::View& view) {
  const proto::View& before = last_view_ack_.view;
  if (view.window > before.window) ++sim_.coverage[path("windows grown")];
  if (view.departed != before.departed && !before.departed.empty())
    ++sim_.coverage[path("ranks lost while others settle")];
  if (view.era > before.era) ++sim_.coverage[path("views compacted")];
  if (view.resize != before.resize && view.resize.from_call <= call_queue_.posted_calls())
    ++sim_.coverage[path("calls cut anew")];
  const auto is_dedicated_in_use = [&](const auto& entry) {
    return entry.second.machine < sim_.scenario.dedicated() && counters_.of_slot(entry.first).in_use;
  };
  if (view.in_use() > 0 && std::ranges::none_of(controls_, is_dedicated_in_use))
    ++sim_.coverage[path("views of own reducers alone")];
}

void SimCommunicator::open_lane(size_t reducer, const proto::Attach& attach) {
  if (attach.lane > 0 && lanes_.contains({static_cast<uint16_t>(reducer), 0}))
    ++sim_.coverage[path("lanes added")];
  openings_.push_back(
      {sim_.network.dial(index_, controls_[reducer].machine, kLaneHandshake, control_), reducer, attach});
}

void SimCommunicator::reset_lanes(const std::vector<bool>& closing) {
  Random& random = sim_.clock.random;
  // An I/O thread may be in the middle of a round, which the real reset waits for.
  if (random.one_in(2)) run_io(random.below(io_threads_.size()));
  for (auto& [id, open] : lanes_) {
    closing[id.reducer] ? open.socket.close(random.one_in(2)) : open.lane.fence();
    if (!closing[id.reducer] && counters_.of_slot(id.reducer).draining_lanes > 0)
      ++sim_.coverage[path("lanes drained")];
  }
  std::erase_if(lanes_, [&](const auto& entry) { return closing[entry.first.reducer]; });
  std::erase_if(openings_, [&](const OpeningLane& lane) { return closing[lane.reducer]; });
  lost_lane_.reset();
  for (const auto& thread : io_threads_) thread->wake();
  if (membership_.has_started()) sim_.on_moment(Moment::kRecovery);
}

void SimCommunicator::log(LogLevel level, const std::string& line) {
  if (level == LogLevel::kWarning) warnings_.push_back(line);
  if (line.find("checksum") != std::string::npos) ++sim_.coverage[path("bad checksums")];
  if (line.find("seems to be stopped") != std::string::npos) ++sim_.coverage[path("stopped ranks named")];
  if (line.find("host is down") != std::string::npos) ++sim_.coverage[path("silent hosts named")];
  if (line.find("no data gets through") != std::string::npos) ++sim_.coverage[path("stalled lanes given up")];
  if (line.find("is slow") != std::string::npos) ++sim_.coverage[path("reducers measured as slow")];
  sim_.trace("worker ", index_, ": ", line);
}

// ---- The I/O threads ----

void SimCommunicator::run_io(size_t thread) {
  const Time now = sim_.clock.now;
  for (auto& [id, open] : lanes_) {
    if (call_queue_.thread_of(id) != thread) continue;
    auto& [lane, socket, failure] = open;
    const size_t bytes = failure ? 0 : socket.read(lane.room(receive_buffer_));
    if (!failure) failure = lane.received(bytes, answered_);
    if (bytes > 0) std::ranges::fill(receive_buffer_, std::byte{0xA5});
    if (failure && !failure->is_damage) throw Violation("a reducer answered with the wrong chunk");
  }
  if (!answered_.empty() && call_queue_.finished_calls() < call_queue_.posted_calls()) {
    longest_pause_ = std::max(longest_pause_, now - std::exchange(moved_at_, now));
  }
  call_queue_.exchange(thread, answered_, tasks_, now);
  for (const client::ChunkTask& task : tasks_) {
    if (task.replay) note_replay(task);
    if (task.may_borrow) ++sim_.coverage[path("chunks kept in the user's buffer")];
    if (!task.announcement.empty() && has_changed_weights_) ++sim_.coverage[path("changes of weights")];
    lanes_.at(task.lane).lane.add(task);
  }
  answered_.clear();
  tasks_.clear();

  for (auto& [id, open] : lanes_) {
    if (call_queue_.thread_of(id) != thread) continue;
    auto& [lane, socket, failure] = open;
    while (lane.has_outgoing()) {
      const std::span<const iovec> parts = lane.outgoing(now);
      if (!lane.sent(socket.write(parts, spec_.zero_copy && lane.outgoing_is_stable()))) break;
    }
    if ((!failure && !socket.failed()) || lost_lane_) continue;
    lost_lane_ = {lane.reducer(), failure.value_or(kClosed)};
    control_.wake();
  }
}

void SimCommunicator::note_replay(const client::ChunkTask& task) {
  if (!last_view_ack_.view.departed.empty()) ++sim_.coverage[path("chunks passed on by a survivor")];
  if (has_changed_weights_) ++sim_.coverage[path("chunks replayed under changed weights")];
  if (task.header.call.number <= call_queue_.finished_calls())
    ++sim_.coverage[path("replays for a call that had returned")];
  const size_t window = last_view_ack_.view.window;
  if (window > 1 && task.header.chunk + window == last_view_ack_.first_missing)
    ++sim_.coverage[path("replays of a whole window")];
}

}  // namespace allsum::sim
