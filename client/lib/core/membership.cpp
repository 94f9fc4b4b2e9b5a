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
      view_{.lanes = static_cast<uint16_t>(settings.lanes),
            .window = static_cast<uint32_t>(settings.window)} {
  call_queue_.halt(view_);
}

bool Membership::is_active() const {
  control_thread_.check();
  return phase_ < Phase::kEnding;
}

void Membership::tick() {
  if (!is_active()) return fail_calls_if_ready();
  if (const uint64_t reads = counters_.reads; std::exchange(reads_, reads) != reads)
    opening_progress_at_ = now_;
  resume_if_ready();
  const CallQueue::Progress progress = check_for_failure();
  if (!is_active()) return;
  if (const auto warning = failure_detector_.take_warning(now_); warning && !settlement_.is_quiet())
    io_.log(LogLevel::kWarning, *warning);

  directory_.look_up_if_due();
  for (size_t reducer = 0; reducer < peers_.size(); ++reducer) check_reducer(reducer);
  if (!has_admitted() && all_joined_at_) admit_first_reducers();
  if (job_incarnation_ == 0 && phase_ == Phase::kGathering) open_lanes_if_ready();
  if (failure_detector_.is_stalled(now_)) on_stall(progress.awaited_reducer);
  if (settings_.rank == 0 && phase_ == Phase::kRunning && view_.departed.empty())
    failure_detector_.has_peer_exited() ? call_queue_.hold_later_calls(false)
                                        : adopt(tuning_.tune(view_, path_, now_));
  if (now_ >= heartbeat_due_ ||
      (reported_first_missing_ < closing_at_ && progress.first_missing >= closing_at_))
    send_heartbeats();
}

// Several ranks may do this at once, and their views merge. No call is cut before all are in one view.
void Membership::admit_first_reducers() {
  const std::vector<proto::ReducerId> ids = directory_.first_reducers(now_ - *all_joined_at_);
  if (ids.empty()) return;
  proto::View first = view_.merged(proto::View::of(ids));
  first.resize = {1, 0, static_cast<uint32_t>(settings_.chunk_bytes),
                  shares_for(first, peers_, settings_.world_size)};
  adopt(first);
}

void Membership::check_reducer(size_t reducer) {
  ReducerPeer& peer = peers_[reducer];
  if (peer.state != ReducerPeer::State::kDown && now_ - peer.last_heard > settings_.silence) {
    disconnect(reducer, cat("no answer for ", format_seconds(settings_.silence)), Disposal::kPark);
  }
  check_opening(reducer);
  // Reducers that are out are dialled too, or two ranks that each dropped a different one would never meet.
  connections_.dial_if_due(reducer);
  if (peer.has_refused) take_out(reducer, peer.last_error);
}

void Membership::check_opening(size_t reducer) {
  ReducerPeer& peer = peers_[reducer];
  const bool is_draining = peer.counters->draining_lanes > 0;
  if (phase_ != Phase::kOpening || (peer.unopened_lanes == 0 && !is_draining)) return;
  // The margin grows with the job, since the reducer may be busy with the handshakes of other lanes, which
  // this rank cannot see.
  const Duration limit = settings_.silence + static_cast<int64_t>(settings_.world_size * view_.lanes) * 1ms;
  if (now_ - std::max(opening_progress_at_, peer.attached_at) <= limit) return;
  const std::string why = is_draining
                              ? diagnosis_.describe_stall_at(peer)
                              : cat("no data connection from rank ", settings_.labels.of(settings_.rank),
                                    " within ", format_seconds(limit));
  now_ - peer.last_heard < settings_.silence / 2 ? on_dropped_data(reducer, why) : take_out(reducer, why);
}

void Membership::on_stall(size_t reducer) {
  // If a rank is stalled at every reducer, no reducer is to blame. New connections may take another route, or
  // find the path mended.
  if (!diagnosis_.ranks_stalled_everywhere().empty()) {
    proto::View next = view_;
    for (proto::View::Entry& entry : next.entries) ++entry.retries;
    return adopt(next);
  }
  on_dropped_data(reducer, diagnosis_.describe_stall_at(peers_[reducer]));
}

// Heartbeats pass and chunks do not. Each such reducer costs a silence limit to find, so after an own one
// all paths between hosts are taken to be alike, and the pool is left to do the work.
void Membership::on_dropped_data(size_t reducer, const std::string& why) {
  if (!uses(reducer)) return;
  const auto is_of_the_pool = [this](const ReducerPeer& peer) {
    return !peer.is_own() && view_.uses(peer.id);
  };
  peers_[reducer].barred_until = now_ + 4 * settings_.silence;
  if (!peers_[reducer].is_own() || std::ranges::none_of(peers_, is_of_the_pool))
    return take_out(reducer, why);
  io_.log(LogLevel::kWarning,
          "heartbeats pass between the job's hosts and data does not; check their MTU. Going on with the "
          "pool alone");
  proto::View next = view_;
  for (ReducerPeer& peer : peers_) {
    if (!peer.is_own()) continue;
    peer.barred_until = now_ + 120 * settings_.silence;
    if (view_.uses(peer.id)) next = next.toggled(peer.id);
  }
  adopt(next);
}

void Membership::on_addresses(size_t source, const std::vector<std::string>& addresses,
                              const std::string& error) {
  if (is_active()) directory_.on_addresses(source, addresses, error);
}

void Membership::on_connected(size_t reducer, proto::ReducerId id, bool colocated) {
  if (!is_active()) return;
  if (id == 0) return disconnect(reducer, "it broke the protocol", Disposal::kClose);
  if (id != peers_[reducer].id) {
    take_out(reducer, "it has started again");
    tuning_.on_new_reducer(reducer);
  }
  if (!directory_.bind(reducer, id)) return connections_.on_duplicate(reducer);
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
  } else if (const auto* new_view = std::get_if<proto::NewView>(&message)) {
    on_new_view(reducer, *new_view);
  } else if (const auto* own = std::get_if<proto::OwnReducers>(&message)) {
    directory_.add_own_reducers(own->reducers, reducer);
  } else if (const auto* leave = std::get_if<proto::Leave>(&message)) {
    on_leave(*leave);
  } else if (const auto* invitation = std::get_if<proto::Invitation>(&message);
             invitation && is_legal(*invitation)) {
    roster_.set_invitation(*invitation);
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
  const ReducerPeer& peer = peers_[reducer];
  const bool is_ours = why.status == Status::kSystemError;
  if (!started_ && (is_ours || why.status == Status::kMismatch)) {
    Failure failure = why;
    failure.reducer = peer.is_own() ? proto::kNoReducer : static_cast<uint16_t>(peer.source);
    if (!is_ours) return end(failure, failure);
    failure.text = cat("cannot connect to reducer ", peer.name, ": ", why.text);
    return give_up(failure);
  }

  const std::string reason = is_ours ? why.text : "refused the job: " + why.text;
  if (job_incarnation_ != 0 && !uses(reducer) && reason != peer.last_error)
    io_.log(level_for(peer), cat("reducer ", peer.name, " stays out of use: ", reason));
  connections_.drop_refused(reducer, reason, disposal);
  if (!started_ && directory_.is_job_refused()) return give_up(diagnosis_.explain_refusals());
  take_out(reducer, reason);
}

void Membership::disconnect(size_t reducer, const std::string& why, Disposal disposal) {
  connections_.drop(reducer, why, disposal);
  if (std::exchange(peers_[reducer].is_warning_deferred, false))
    log_out_of_use(reducer, level_for(peers_[reducer]));
  take_out(reducer, why);
}

void Membership::on_lane_lost(size_t reducer, const Failure& why) {
  if (!is_active()) return;
  if (why.status != Status::kPoolLost) on_rejection(reducer, why, Disposal::kPark);
  if (!is_active()) return;
  // A new view makes every rank resend what is in flight.
  if (why.is_damage && connections_.tolerate_damage(reducer, why.text))
    return adopt(view_.retried(peers_[reducer].id));
  take_out(reducer, why.status == Status::kPoolLost ? why.text : peers_[reducer].last_error);
}

// Any one rank may take a reducer out, since a false alarm only costs a pause and cannot change a result.
void Membership::take_out(size_t reducer, const std::string& why) {
  if (!uses(reducer)) return;
  peers_[reducer].last_error = why;
  adopt(view_.toggled(peers_[reducer].id));
}

bool Membership::is_legal(const proto::View::Resize& resize) const {
  return (resize.count > view_.resize.count || (resize.count == 1 && job_incarnation_ == 0)) &&
         resize.from_call >= view_.resize.from_call && resize.chunk_bytes >= proto::kMinChunkBytes &&
         resize.chunk_bytes <= settings_.chunk_bytes && resize.chunk_bytes % 8 == 0 && resize.shares > 0;
}

bool Membership::is_legal(const proto::Invitation& invitation) const {
  return settings_.is_joiner && invitation.members > 0 && invitation.members <= invitation.first_rank &&
         invitation.first_rank + settings_.world_size <= invitation.world_size &&
         invitation.world_size <= proto::kMaxRanks;
}

void Membership::on_new_view(size_t reducer, const proto::NewView& message) {
  const proto::View merged = view_.merged(message.view);
  if (merged.entries.size() > proto::kMaxViewEntries || merged.window > settings_.most_window ||
      (merged.resize != view_.resize && !is_legal(merged.resize)) ||
      (merged.resize.count == 0 && !merged.entries.empty()) || !settlement_.is_legal(merged))
    return disconnect(reducer, "it broke the protocol", Disposal::kClose);
  if (message.view.departed.empty()) return adopt(merged);
  settlement_.note_cause(message.cause, merged.departed);
  if (settlement_.speak_up() && merged == view_) return send_view_acks();
  adopt(merged);
}

void Membership::adopt(proto::View view) {
  if (view == view_ || !is_active() || !accept_departures(view)) return;
  // Every rank has joined a reducer before that goes into use, so one that has no slot here has gone since.
  for (proto::View::Entry& entry : view.entries) {
    if (entry.is_in_use() && !directory_.slot_of(entry.reducer)) ++entry.toggles;
  }
  if (view.entries.size() - view.in_use() > settings_.most_unused_entries) view = view.compacted();
  const proto::View before = std::exchange(view_, view);
  std::vector<bool> closing;
  for (const ReducerPeer& peer : peers_) closing.push_back(!view_.keeps_lanes_of(before, peer.id));
  // `first_missing` stands still until the next Start, so every reducer works out the same place to resume.
  reset_lanes(closing);
  roster_.set_departed(view_.departed);  // only now, so that whoever sees it sends nothing in the last view
  failure_detector_.on_lanes_changed(now_);
  phase_ = Phase::kGathering;

  if (!view_.has_toggles_of(before) || view_.era != before.era) tuning_.on_pool_changed(now_);
  for (size_t reducer = 0; reducer < peers_.size(); ++reducer) {
    ReducerPeer& peer = peers_[reducer];
    peer.start.reset();
    if (peer.report) peer.report->min_next_to_send = 0;
    if (view_.entry(peer.id).toggles != before.entry(peer.id).toggles) on_toggled(reducer);
  }
  directory_.update_listing();
  send_view_acks();
}

void Membership::reset_lanes(const std::vector<bool>& closing) {
  call_queue_.halt(view_);
  io_.reset_lanes(closing);
  for (size_t reducer = 0; reducer < peers_.size(); ++reducer) {
    if (closing[reducer]) peers_[reducer].unopened_lanes = peers_[reducer].lanes = 0;
  }
}

void Membership::on_toggled(size_t reducer) {
  ReducerPeer& peer = peers_[reducer];
  const bool in_use = uses(reducer);
  const bool was_in_use = peer.counters->in_use.exchange(in_use);
  if (was_in_use && !in_use) return on_out_of_use(reducer);
  connections_.on_toggled(reducer, false);
  if (was_in_use == in_use) return;
  peer.has_been_used = true;
  if (!peer.is_own()) tuning_.on_pool_grown();
  peer.is_warning_deferred = false;
  if (peer.is_up()) peer.last_error.clear();
  if (peer.history.has_been_out || (job_incarnation_ != 0 && !peer.is_own())) ++counters_.rejoins;
  if (job_incarnation_ != 0)
    io_.log(LogLevel::kInfo,
            cat("reducer ", peer.name, " is in use", peer.history.has_been_out ? " again" : ""));
}

void Membership::on_out_of_use(size_t reducer) {
  ReducerPeer& peer = peers_[reducer];
  connections_.on_toggled(reducer, true);
  ++counters_.failovers;
  if (peer.last_error.empty() && !peer.stalled.empty()) peer.last_error = diagnosis_.describe_stall_at(peer);
  // A rank that was cut off has taken out every reducer, and they return as soon as it does. So the warning
  // is deferred until this rank loses the reducer too.
  peer.is_warning_deferred = peer.last_error.empty() && failure_detector_.had_silent_rank_recently(now_);
  const bool is_old_news = settings_.rail && !peer.has_been_used;
  log_out_of_use(reducer, peer.is_warning_deferred || is_old_news ? LogLevel::kInfo : level_for(peer));
}

// An own reducer goes when its host does, which the ranks there report. Where rails carry the calls, they
// warn.
LogLevel Membership::level_for(const ReducerPeer& peer) const {
  return peer.is_own() || call_queue_.carries_markers() ? LogLevel::kInfo : LogLevel::kWarning;
}

void Membership::log_out_of_use(size_t reducer, LogLevel level) {
  if (failure_detector_.has_peer_exited() || !view_.departed.empty()) return;
  const std::string sequel = view_.in_use() == 0
                                 ? "waiting for a reducer to come back"
                                 : cat("going on with ", view_.in_use(), " of ", directory_.size());
  io_.log(level, cat("reducer ", peers_[reducer].name, " is out of use (", peers_[reducer].why_lost(), "); ",
                     sequel));
}

void Membership::send_view_ack(size_t reducer) {
  if (!peers_[reducer].is_up()) return;
  if (!settlement_.is_quiet())
    io_.send(reducer, proto::ViewAck{view_, call_queue_.progress().first_missing,
                                     call_queue_.reach(view_.departed), settlement_.cause()});
  send_heartbeat(reducer);
}

void Membership::send_view_acks() {
  for (size_t reducer = 0; reducer < peers_.size(); ++reducer) send_view_ack(reducer);
}

void Membership::send_heartbeat(size_t reducer) {
  const ReducerPeer& peer = peers_[reducer];
  if (!peer.is_up()) return;
  const CallQueue::Progress progress = call_queue_.progress();
  // A handshake alone does not show that the connection works, so a report must have come.
  const bool accepts_rejoin =
      has_admitted() && peer.report && !connections_.is_on_probation(reducer, view_.in_use() > 0);
  io_.send(reducer, proto::Heartbeat{.first_missing = progress.first_missing,
                                     .next_to_send = phase_ == Phase::kRunning ? progress.next_to_send : 0,
                                     .calls = progress.calls,
                                     .closing = closing_,
                                     .accepts_rejoin = accepts_rejoin,
                                     .unanswered = call_queue_.first_unanswered_by(reducer),
                                     .pool_size = static_cast<uint16_t>(directory_.size())});
}

void Membership::send_heartbeats() {
  reported_first_missing_ = call_queue_.progress().first_missing;
  heartbeat_due_ = now_ + proto::heartbeat_interval(settings_.silence);
  for (size_t reducer = 0; reducer < peers_.size(); ++reducer) send_heartbeat(reducer);
}

void Membership::tell_reducers(const proto::Observations& observations) {
  for (size_t reducer = 0; reducer < peers_.size(); ++reducer) {
    // `allsum status` asks only the pool.
    if (peers_[reducer].is_up() && !peers_[reducer].is_own()) io_.send(reducer, observations);
  }
}

void Membership::on_report(size_t reducer, proto::Report report) {
  ReducerPeer& peer = peers_[reducer];
  leave_out(view_.departed, report);
  // The reducer reports this rank as silent, so the path works in one direction only. The delay lets a rank
  // that was merely paused be heard again.
  if (!report.silent.contains(settings_.rank)) peer.hears_us_at = now_;
  if (now_ - peer.hears_us_at > settings_.silence / 5)
    return disconnect(reducer, "it does not hear this rank", Disposal::kPark);
  connections_.on_report(reducer);
  if (report.absent.empty() && !all_joined_at_) all_joined_at_ = now_;
  peer.has_had_all_ranks = peer.has_had_all_ranks || report.absent.empty();
  // Where hosts cannot reach one another, an own reducer would report the other hosts' ranks as lost.
  if (peer.is_own() && !peer.has_had_all_ranks && !settings_.reducers.empty()) return;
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
  if (is_first && !uses(reducer)) send_heartbeat(reducer);
  if (is_first && !started_) peer.last_error.clear();
  closing_at_ = std::max(closing_at_, report.closing_at);
}

void Membership::on_start(size_t reducer, const proto::Start& start) {
  if (start.view != view_ || phase_ != Phase::kGathering) return;
  if (start.lanes == 0 || start.lanes > proto::kMaxLanes || !call_queue_.can_resume_from(start.first_chunk) ||
      (!view_.departed.empty() &&
       (start.cut < start.first_chunk || start.cut > call_queue_.reach(view_.departed)))) {
    return disconnect(reducer, "it broke the protocol", Disposal::kClose);
  }
  // The reducer has dropped the job unseen, and has none of the lanes that this rank still holds.
  if (peers_[reducer].lanes > 0 && start.session != peers_[reducer].session)
    return adopt(view_.retried(peers_[reducer].id));
  peers_[reducer].start = start;
  peers_[reducer].last_error.clear();
  open_lanes_if_ready();
}

void Membership::open_lanes_if_ready() {
  std::vector<proto::Schedule::Target> pool;
  const proto::Start* first = nullptr;
  size_t ranks_on_a_host = 1;
  for (const proto::View::Entry& entry : view_.entries) {
    if (!entry.is_in_use()) continue;
    const size_t reducer = directory_.slot_of(entry.reducer).value();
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
    pool.push_back(
        {.slot = static_cast<uint16_t>(reducer), .lanes = start->lanes, .colocated = start->local_ranks > 0});
    ranks_on_a_host = std::max<size_t>(ranks_on_a_host, start->local_ranks);
  }
  if (first == nullptr) return;
  if (job_incarnation_ == 0 && all_joined_at_ && directory_.expects_an_answer(now_ - *all_joined_at_)) return;
  if (std::exchange(job_incarnation_, first->job_incarnation) == 0) on_first_start();
  shares_hosts_ = first->shares_hosts;
  hosts_ = std::clamp<size_t>(first->hosts, 1, settings_.world_size);
  first_chunk_ = first->first_chunk;
  cut_ = first->cut;
  path_ = {.pool = pool,
           .worker_hosts = (settings_.world_size + ranks_on_a_host - 1) / ranks_on_a_host,
           .window = view_.window,
           .slots = peers_.size()};
  io_.claim_lanes(view_.lanes, view_.lanes);
  phase_ = Phase::kOpening;
  opening_steps_ = 0;
  on_lane_step();
  for (size_t reducer = 0; reducer < peers_.size(); ++reducer) {
    if (uses(reducer)) open_lanes(reducer);
  }
}

// Those that the reducer's Start has, and this rank lacks.
void Membership::open_lanes(size_t reducer) {
  ReducerPeer& peer = peers_[reducer];
  peer.session = peer.start->session;
  for (; peer.lanes < peer.start->lanes; ++peer.unopened_lanes)
    io_.open_lane(reducer, {peer.session, peer.lanes++, settings_.rank});
}

void Membership::on_first_start() {
  for (const size_t reducer : directory_.unused_entries()) on_out_of_use(reducer);
  // A reducer that the job started without may still hold some ranks as a forming job, and so have no room
  // for the started one. Dialling again makes them join with the job incarnation.
  for (size_t reducer = 0; reducer < peers_.size(); ++reducer) {
    if (!uses(reducer) && peers_[reducer].is_up())
      connections_.drop(reducer, "the job has started without it", Disposal::kClose);
  }
}

void Membership::on_lane_step() {
  opening_progress_at_ = now_;
  ++opening_steps_;
}

void Membership::on_lane_open(size_t reducer, Duration round_trip) {
  --peers_[reducer].unopened_lanes;
  peers_[reducer].round_trip = round_trip;
  on_lane_step();
}

void Membership::resume_if_ready() {
  if (phase_ != Phase::kOpening) return;
  for (size_t reducer = 0; reducer < peers_.size(); ++reducer) {
    if (peers_[reducer].unopened_lanes > 0 || peers_[reducer].counters->draining_lanes > 0) return;
    if (uses(reducer)) path_.round_trip = std::max(path_.round_trip, peers_[reducer].round_trip);
  }
  phase_ = Phase::kRunning;
  started_ = true;
  failure_detector_.on_lanes_changed(now_);
  if (!view_.departed.empty()) call_queue_.cut(cut_);
  call_queue_.resume(first_chunk_, path_);
  if (!view_.departed.empty()) send_heartbeats();  // `first_missing` may have gone back
}

}  // namespace allsum::client
