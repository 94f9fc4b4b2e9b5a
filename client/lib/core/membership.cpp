#include "client/lib/core/membership.hpp"

#include <algorithm>
#include <utility>

#include "common/base/text.hpp"
#include "proto/limits.hpp"

namespace allsum::client {

using namespace std::chrono_literals;
using proto::Failure;
using proto::Status;

Membership::Membership(const CoreSettings& settings, CallQueue& call_queue, CommCounters& counters,
                       ControlIo& io, Time now)
    : settings_(settings),
      call_queue_(call_queue),
      counters_(counters),
      io_(io),
      now_(now),
      weight_tuner_(settings.reducers,
                    [&io](LogLevel level, const std::string& line) { io.log(level, line); }) {}

bool Membership::is_active() const {
  control_thread_.check();
  return phase_ != Phase::kEnded;
}

void Membership::tick() {
  if (!is_active()) return;
  const CallQueue::Progress progress = call_queue_.progress();
  const auto failure = failure_detector_.check(
      {progress, counters_.reads, started_, phase_ == Phase::kRunning, job_incarnation_ != 0, opening_steps_},
      now_);
  if (closing_ && (failure || failure_detector_.may_leave(progress.first_missing, now_))) {
    const Failure closed{Status::kAborted, "the communicator is closed"};
    // A rank that still waits for a result must learn the real failure, and not blame this one for leaving.
    if (failure && !failure_detector_.has_peer_closed()) return end(closed, *failure);
    const std::string text = cat("rank ", settings_.labels.of(settings_.rank),
                                 " has left: it closed its communicator after ", progress.calls, " calls");
    return end(closed, {.text = text, .ranks = {settings_.rank}});
  }
  if (failure) return end(*failure, *failure);
  if (const auto warning = failure_detector_.take_warning(now_)) io_.log(LogLevel::kWarning, *warning);

  for (size_t reducer = 0; reducer < peers_.size(); ++reducer) check_reducer(reducer);
  if (failure_detector_.is_stalled(now_)) on_stall(schedule_.reducer_of(progress.first_unanswered));
  if (settings_.rank == 0 && settings_.balances && phase_ == Phase::kRunning) balance();
  if (now_ >= heartbeat_due_ ||
      (reported_first_missing_ < closing_at_ && progress.first_missing >= closing_at_))
    send_heartbeats();
}

// Rank 0 alone decides on the weights. The others learn of them as of any new view.
void Membership::balance() {
  // Reducers that all share this host's processors differ only by chance.
  if (std::ranges::all_of(peers_, &ReducerPeer::colocated) || failure_detector_.has_peer_exited())
    return call_queue_.hold_later_calls(false);
  const std::optional<RateSample> sample = call_queue_.take_sample();
  if (sample && weight_tuner_.weights() == view_.weights) weight_tuner_.on_sample(*sample, now_);
  // A new view needs every rank, and one that has finished its last call may already have exited. So the
  // weights change only once a further call is posted, which is held back until then.
  const bool has_new_weights = weight_tuner_.weights() != view_.weights;
  call_queue_.hold_later_calls(has_new_weights);
  if (has_new_weights && call_queue_.progress().has_backlog)
    adopt(view_.with_weights(weight_tuner_.weights()));
}

void Membership::check_reducer(size_t reducer) {
  ReducerPeer& peer = peers_[reducer];
  if (peer.state != ReducerPeer::State::kDown && now_ - peer.last_heard > settings_.silence) {
    disconnect(reducer, cat("no answer for ", format_seconds(settings_.silence)), Disposal::kPark);
  }
  check_opening(reducer);
  // Reducers that are out are dialled too, or two ranks that each dropped a different one would never meet.
  connections_.dial_if_due(reducer);
  // Once all ranks have joined, a job waits only briefly for the rest of a pool that may be starting too.
  const Duration limit = std::min({Duration(2s), settings_.silence, settings_.join_timeout / 4});
  if (!started_ && !peer.is_up() && all_joined_at_ && (peer.has_refused || now_ - *all_joined_at_ > limit)) {
    take_out(reducer, peer.last_error);
  }
}

void Membership::check_opening(size_t reducer) {
  ReducerPeer& peer = peers_[reducer];
  if (phase_ != Phase::kOpening || peer.unopened_lanes == 0) return;
  // The margin grows with the job, since the reducer may be busy with the handshakes of other lanes, which
  // this rank cannot see.
  const Duration limit =
      settings_.silence + static_cast<int64_t>(settings_.world_size * settings_.lanes) * 1ms;
  if (now_ - std::max(opening_progress_at_, peer.attached_at) <= limit) return;
  peer.drops_data = now_ - peer.last_heard < settings_.silence / 2;
  take_out(reducer, cat("no data connection from rank ", settings_.labels.of(settings_.rank), " within ",
                        format_seconds(limit)));
}

void Membership::on_stall(size_t reducer) {
  // If a rank is stalled at every reducer, no reducer is to blame. New connections may take another route, or
  // find the path mended.
  if (!diagnosis_.ranks_stalled_everywhere().empty()) return adopt(view_.retried());
  peers_[reducer].drops_data = true;
  take_out(reducer, diagnosis_.describe_stall_at(peers_[reducer]));
}

void Membership::on_connected(size_t reducer, bool colocated) {
  if (!is_active()) return;
  connections_.on_connected(reducer, colocated, job_incarnation_);
  send_view_ack(reducer);
}

void Membership::on_message(size_t reducer, const proto::Message& message) {
  if (!is_active()) return;
  peers_[reducer].last_heard = now_;
  if (const auto* report = std::get_if<proto::Report>(&message)) {
    on_report(reducer, *report);
  } else if (const auto* start = std::get_if<proto::Start>(&message)) {
    on_start(reducer, *start);
  } else if (const auto* new_view = std::get_if<proto::NewView>(&message);
             new_view && new_view->view.size() == view_.size()) {
    adopt(view_.merged(new_view->view));
  } else if (const auto* leave = std::get_if<proto::Leave>(&message)) {
    // A rank can only close a job that has started, even if our own lanes were not open yet.
    started_ = started_ || leave->status == Status::kOk;
    failure_detector_.on_leave(*leave, now_);
  } else if (const auto* refusal = std::get_if<proto::Refusal>(&message)) {
    const Status status = refusal->status == Status::kMismatch ? Status::kMismatch : Status::kRefused;
    on_disconnected(reducer, {.status = status, .text = printable(refusal->reason), .ranks = refusal->ranks});
  } else {
    disconnect(
        reducer,
        std::holds_alternative<proto::GoAway>(message) ? "it is shutting down" : "it broke the protocol",
        Disposal::kClose);
  }
}

void Membership::on_disconnected(size_t reducer, const Failure& why) {
  if (!is_active()) return;
  if (why.status != Status::kPoolLost) return on_rejection(reducer, why, Disposal::kClose);
  const Disposal disposal = why.is_damage ? Disposal::kPark : Disposal::kClose;
  if (why.is_damage && connections_.tolerate_damage(reducer, why.text))
    return connections_.drop(reducer, why.text, disposal);
  disconnect(reducer, why.text, disposal);
}

// A reducer that refuses the job is treated like a dead one, unless they all refuse.
void Membership::on_rejection(size_t reducer, const Failure& why, Disposal disposal) {
  const bool is_ours = why.status == Status::kSystemError;
  if (!started_ && (is_ours || why.status == Status::kMismatch)) {
    Failure failure = why;
    failure.reducer = static_cast<uint16_t>(reducer);
    if (!is_ours) return end(failure, failure);
    failure.text = cat("cannot connect to reducer ", settings_.reducers[reducer], ": ", why.text);
    return give_up(failure);
  }

  const std::string reason = is_ours ? why.text : "refused the job: " + why.text;
  if (!view_.uses(reducer) && reason != peers_[reducer].last_error)
    io_.log(LogLevel::kWarning, cat("reducer ", settings_.reducers[reducer], " stays out of use: ", reason));
  connections_.drop_refused(reducer, reason, disposal);
  if (started_) return take_out(reducer, reason);
  if (std::ranges::all_of(peers_, &ReducerPeer::has_refused)) give_up(diagnosis_.explain_refusals());
}

void Membership::disconnect(size_t reducer, const std::string& why, Disposal disposal) {
  const bool was_up = peers_[reducer].is_up();
  connections_.drop(reducer, why, disposal);
  if (std::exchange(peers_[reducer].is_warning_deferred, false)) log_out_of_use(reducer, LogLevel::kWarning);
  if (was_up || started_) take_out(reducer, why);
}

void Membership::on_lane_lost(size_t reducer, const Failure& why) {
  if (!is_active()) return;
  if (why.status != Status::kPoolLost) on_rejection(reducer, why, Disposal::kPark);
  if (!is_active()) return;
  // A new view makes every rank resend what is in flight.
  if (why.is_damage && connections_.tolerate_damage(reducer, why.text)) return adopt(view_.retried());
  take_out(reducer, why.status == Status::kPoolLost ? why.text : peers_[reducer].last_error);
}

// Any one rank may take a reducer out, since a false alarm only costs a pause and cannot change a result.
void Membership::take_out(size_t reducer, const std::string& why) {
  if (!view_.uses(reducer)) return;
  peers_[reducer].last_error = why;
  adopt(view_.toggled(reducer));
}

void Membership::adopt(const proto::View& view) {
  if (view == view_) return;
  // `first_missing` stands still until the next Start, so every reducer works out the same place to resume.
  call_queue_.halt();
  io_.close_lanes();
  failure_detector_.on_lanes_changed(now_);
  phase_ = Phase::kGathering;

  const proto::View before = std::exchange(view_, view);
  for (size_t reducer = 0; reducer < peers_.size(); ++reducer) {
    peers_[reducer].start.reset();
    if (peers_[reducer].report) peers_[reducer].report->min_next_to_send = 0;
    if (view_.generations[reducer] != before.generations[reducer]) on_toggled(reducer);
  }
  for (size_t reducer = 0; reducer < peers_.size(); ++reducer) send_view_ack(reducer);
}

void Membership::on_toggled(size_t reducer) {
  weight_tuner_.on_pool_changed();
  ReducerPeer& peer = peers_[reducer];
  const bool in_use = view_.uses(reducer);
  const bool was_in_use = counters_.reducers[reducer].in_use.exchange(in_use);
  connections_.on_toggled(reducer, was_in_use && !in_use);
  if (was_in_use == in_use) return;
  if (in_use) {
    ++counters_.rejoins;
    peer.is_warning_deferred = false;
    peer.last_error.clear();
    return io_.log(LogLevel::kInfo, cat("reducer ", settings_.reducers[reducer], " is in use again"));
  }

  ++counters_.failovers;
  if (peer.last_error.empty() && !peer.stalled.empty()) peer.last_error = diagnosis_.describe_stall_at(peer);
  // A rank that was cut off has taken out every reducer, and they return as soon as it does. So the warning
  // is deferred until this rank loses the reducer too.
  peer.is_warning_deferred = peer.last_error.empty() && failure_detector_.had_silent_rank_recently(now_);
  log_out_of_use(reducer, peer.is_warning_deferred ? LogLevel::kInfo : LogLevel::kWarning);
}

void Membership::log_out_of_use(size_t reducer, LogLevel level) {
  if (failure_detector_.has_peer_exited()) return;
  const std::string sequel = view_.in_use() == 0
                                 ? "waiting for a reducer to come back"
                                 : cat("going on with ", view_.in_use(), " of ", view_.size());
  io_.log(level, cat("reducer ", settings_.reducers[reducer], " is out of use (", peers_[reducer].why_lost(),
                     "); ", sequel));
}

void Membership::send_view_ack(size_t reducer) {
  if (!peers_[reducer].is_up()) return;
  io_.send(reducer, proto::ViewAck{view_, call_queue_.progress().first_missing});
  send_heartbeat(reducer);
}

void Membership::send_heartbeat(size_t reducer) {
  const ReducerPeer& peer = peers_[reducer];
  if (!peer.is_up()) return;
  const CallQueue::Progress progress = call_queue_.progress();
  // A handshake alone does not show that the connection works, so a report must have come.
  const bool accepts_rejoin = peer.report && !connections_.is_on_probation(reducer, view_.in_use() > 0);
  io_.send(reducer, proto::Heartbeat{.first_missing = progress.first_missing,
                                     .next_to_send = phase_ == Phase::kRunning ? progress.next_to_send : 0,
                                     .calls = progress.calls,
                                     .closing = closing_,
                                     .accepts_rejoin = accepts_rejoin,
                                     .unanswered = call_queue_.first_unanswered_by(reducer)});
}

void Membership::send_heartbeats() {
  reported_first_missing_ = call_queue_.progress().first_missing;
  heartbeat_due_ = now_ + proto::heartbeat_interval(settings_.silence);
  for (size_t reducer = 0; reducer < peers_.size(); ++reducer) send_heartbeat(reducer);
}

void Membership::on_report(size_t reducer, const proto::Report& report) {
  ReducerPeer& peer = peers_[reducer];
  // The reducer reports this rank as silent, so the path works in one direction only. The delay lets a rank
  // that was merely paused be heard again.
  if (!report.silent.contains(settings_.rank)) peer.hears_us_at = now_;
  if (now_ - peer.hears_us_at > settings_.silence / 5)
    return disconnect(reducer, "it does not hear this rank", Disposal::kPark);
  if (report.min_first_missing > failure_detector_.min_first_missing()) {
    for (ReducerPeer& each : peers_) each.stalled.clear();
  }
  if (!report.stalled.empty()) peer.stalled = report.stalled;
  if (phase_ == Phase::kOpening && peer.report && report.attached > peer.report->attached) {
    peer.attached_at = now_;
    opening_steps_ += report.attached - peer.report->attached;
  }
  failure_detector_.on_report(peer, report, now_);
  const bool is_first = !std::exchange(peer.report, report);
  if (is_first && !view_.uses(reducer)) send_heartbeat(reducer);
  if (is_first && !started_) peer.last_error.clear();
  connections_.on_report(reducer);
  closing_at_ = std::max(closing_at_, report.closing_at);
}

void Membership::on_start(size_t reducer, const proto::Start& start) {
  if (!all_joined_at_) all_joined_at_ = now_;
  if (start.view != view_ || phase_ != Phase::kGathering) return;
  if (start.lanes == 0 || start.lanes > proto::kMaxLanes || !call_queue_.can_resume_from(start.first_chunk)) {
    return disconnect(reducer, "it broke the protocol", Disposal::kClose);
  }
  peers_[reducer].start = start;
  peers_[reducer].last_error.clear();
  open_lanes_if_ready();
}

void Membership::open_lanes_if_ready() {
  std::vector<proto::Schedule::Target> pool(peers_.size());
  std::vector<LaneSpec> lanes;
  const proto::Start* first = nullptr;
  size_t ranks_on_a_host = 1;
  for (size_t reducer = 0; reducer < peers_.size(); ++reducer) {
    if (!view_.uses(reducer)) continue;
    const std::optional<proto::Start>& start = peers_[reducer].start;
    if (!start) return;
    if (first == nullptr) first = &*start;
    if (start->job_incarnation != (job_incarnation_ != 0 ? job_incarnation_ : first->job_incarnation) ||
        start->first_chunk != first->first_chunk) {
      const Failure failure{Status::kMismatch,
                            cat("two processes claim one rank of job ", quote(settings_.job),
                                ": its reducers do not see the same workers")};
      return end(failure, failure);
    }
    pool[reducer] = {start->lanes, view_.weights[reducer], start->local_ranks > 0};
    peers_[reducer].unopened_lanes = start->lanes;
    ranks_on_a_host = std::max<size_t>(ranks_on_a_host, start->local_ranks);
    for (uint16_t lane = 0; lane < start->lanes; ++lane)
      lanes.push_back({reducer, {start->session, lane, settings_.rank}});
  }
  if (first == nullptr) return;
  if (std::exchange(job_incarnation_, first->job_incarnation) == 0) rejoin_unused_reducers();
  first_chunk_ = first->first_chunk;
  schedule_ = proto::Schedule(pool, (settings_.world_size + ranks_on_a_host - 1) / ranks_on_a_host);
  phase_ = Phase::kOpening;
  opening_steps_ = 0;
  on_lane_step();
  io_.open_lanes(lanes);
}

// A reducer that the job started without may still hold some ranks as a forming job, and so have no room for
// the started one. Dialling again makes them join with the job incarnation.
void Membership::rejoin_unused_reducers() {
  for (size_t reducer = 0; reducer < peers_.size(); ++reducer) {
    if (!view_.uses(reducer) && peers_[reducer].is_up())
      connections_.drop(reducer, "the job has started without it", Disposal::kClose);
  }
}

void Membership::on_lane_step() {
  opening_progress_at_ = now_;
  ++opening_steps_;
}

void Membership::on_lane_open(size_t reducer) {
  --peers_[reducer].unopened_lanes;
  on_lane_step();
}

void Membership::on_lanes_open(Duration round_trip) {
  if (!is_active() || phase_ != Phase::kOpening) return;
  phase_ = Phase::kRunning;
  started_ = true;
  failure_detector_.on_lanes_changed(now_);
  call_queue_.resume(first_chunk_, schedule_, round_trip);
}

void Membership::close() {
  if (!is_active() || closing_) return;
  closing_ = true;
  failure_detector_.on_closing(now_);
  send_heartbeats();
}

void Membership::give_up(const Failure& why) {
  const bool is_local = why.status == Status::kAborted || why.status == Status::kSystemError;
  Failure for_others = is_local ? Failure{.status = Status::kPeerLost, .ranks = {settings_.rank}} : why;
  for_others.text = cat("rank ", settings_.labels.of(settings_.rank), " gave up: ", why.text);
  end(why, for_others);
}

void Membership::end(const Failure& why, const Failure& for_others) {
  if (!is_active()) return;
  phase_ = Phase::kEnded;
  call_queue_.halt();
  io_.close_lanes();
  const proto::Leave leave{for_others.status,  call_queue_.progress().first_missing,
                           for_others.text,    for_others.ranks,
                           for_others.reducer, for_others.call};
  for (size_t reducer = 0; reducer < peers_.size(); ++reducer) {
    if (peers_[reducer].is_up()) io_.send(reducer, leave);
  }
  io_.await_buffers();
  call_queue_.fail(why);
}

}  // namespace allsum::client
