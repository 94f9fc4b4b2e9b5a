// The part of Membership in which ranks leave the job: others by departing, and this one by closing or
// failing.
#include <algorithm>

#include "client/lib/core/membership.hpp"
#include "proto/limits.hpp"

namespace allsum::client {

using proto::Failure;
using proto::Status;
using Verdict = FailureDetector::Verdict;

// Gives the progress by which it has judged.
CallQueue::Progress Membership::check_for_failure() {
  serve_roster();
  CallQueue::Progress progress = call_queue_.progress();
  if (!is_active()) return progress;
  if ((progress.wants_sum || (closing_ && roster_.goes_on())) && settlement_.speak_up()) send_view_acks();
  const bool is_running = phase_ == Phase::kRunning;
  const bool is_settling = !view_.departed.empty() && !settlement_.is_quiet();
  if (is_settling && is_running && progress.is_whole) fail_calls(settlement_.failure());
  fail_calls_if_ready();
  // The wait for a view in which to settle or to vote is timed like a call.
  if ((is_settling || progress.wants_sum) && !is_running && !progress.oldest_call)
    progress.oldest_call.emplace();

  std::optional<Verdict> verdict = failure_detector_.check(
      {progress, reads_, started_, is_running, job_incarnation_ != 0, opening_steps_}, now_);
  if (const auto pool_lost = settlement_.check_pool(now_); pool_lost && !failure_) verdict = {*pool_lost};
  const bool goes_on_without = verdict && !verdict->gone.empty() && can_settle();
  if (closing_ && ((verdict && (!goes_on_without || verdict->failure.is_close)) || settlement_.is_quiet() ||
                   failure_detector_.may_leave(progress.first_missing, now_))) {
    leave(verdict);
  } else if (goes_on_without) {
    depart(*verdict, progress);
  } else if (verdict) {
    fail(verdict->failure);
  }
  return progress;
}

void Membership::serve_roster() {
  for (const Roster::Loss& loss : roster_.take_losses()) {
    const proto::Ranks& gone = loss.cause.ranks;
    if (without(gone, view_.departed).empty()) continue;
    if (!can_settle()) return fail(loss.cause);
    depart({loss.cause, gone, loss.have_ended ? gone : proto::Ranks()}, call_queue_.progress());
  }
  std::vector<proto::Joiner> joiners;
  for (const ReducerPeer& peer : peers_) {
    if (peer.report) joiners.insert(joiners.end(), peer.report->joiners.begin(), peer.report->joiners.end());
  }
  std::ranges::sort(joiners);
  joiners.erase(std::ranges::unique(joiners).begin(), joiners.end());
  roster_.set_joiners(joiners);
  for (const proto::Invitation& invitation : roster_.take_invitations()) {
    for (size_t reducer = 0; reducer < peers_.size() && is_active(); ++reducer) {
      if (peers_[reducer].is_up()) io_.send(reducer, invitation);
    }
  }
}

void Membership::on_leave(const proto::Leave& leave) {
  if (view_.departed.contains(leave.rank)) return;
  if (leave.departed.contains(settings_.rank)) return fail(given_up(settings_));
  // A rank can only close a job that has started, even if our own lanes were not open yet.
  started_ = started_ || leave.status == Status::kOk;
  failure_detector_.on_leave(leave, now_);
}

void Membership::depart(const Verdict& verdict, const CallQueue::Progress& progress) {
  const Failure& why = verdict.failure;
  settlement_.note_cause({why.text, why.ranks, why.is_close}, verdict.gone);
  const bool is_alone = verdict.gone.size() + 1 == settings_.world_size;
  const bool has_nothing_to_fetch = (verdict.leaves_nothing_to_fetch || is_alone) && view_.departed.empty();
  const bool has_settled = failure_ && phase_ == Phase::kRunning && progress.is_whole;
  if ((has_nothing_to_fetch || has_settled) && !progress.wants_sum && !closing_) settlement_.fall_quiet();
  adopt(view_.merged({.departed = verdict.gone, .ended = verdict.ended}));
  if (!has_nothing_to_fetch || !is_active() || !settlement_.is_quiet()) return;
  call_queue_.cut(call_queue_.progress().first_missing);
  fail_calls(settlement_.failure());
}

// Before `view` is adopted. If false, the communicator has ended.
bool Membership::accept_departures(proto::View& view) {
  if (view.departed == view_.departed) return true;
  settlement_.count_ended(view);
  // A side that cannot go on keeps its view to itself, or it would take the other side's ranks with it.
  std::optional<Failure> objection = objection_to(view, settings_);
  if (!objection && (!settings_.settles || job_incarnation_ == 0)) objection = settlement_.failure();
  if (objection) {
    fail(*objection);
    return false;
  }
  for (ReducerPeer& peer : peers_) {
    if (peer.report) leave_out(view.departed, *peer.report);
    peer.stalled = without(peer.stalled, view.departed);
  }
  failure_detector_.on_departed(view.departed);
  closing_at_ = 0;
  return true;
}

void Membership::close() {
  if (!is_active() || closing_) return;
  closing_ = true;
  failure_detector_.on_closing(now_);
  send_heartbeats();
}

// Ends a close. A rank that still waits for a result must learn the real failure, and not blame this one.
void Membership::leave(const std::optional<Verdict>& verdict) {
  Failure for_others = closed_after(call_queue_.finished_calls(), settings_);
  if (failure_) std::tie(for_others.text, for_others.ranks) = std::tie(failure_->text, failure_->ranks);
  if (verdict && !verdict->failure.is_close) for_others = verdict->failure;
  end({Status::kAborted, "the communicator is closed"}, for_others);
}

void Membership::give_up(const Failure& why) { end(why, as_seen_by_others(why, settings_)); }

void Membership::end(const Failure& why, const Failure& for_others) {
  if (!is_active()) return;
  reset_lanes(std::vector<bool>(peers_.size(), true));
  ending_ = settlement_.failure_after(why);
  phase_ = Phase::kEnding;
  roster_.set_joiners({});
  // The others on a side that cannot go on may hear of the lost ranks only from this one.
  const Failure& told =
      why.status == Status::kPeerLost && for_others.status == why.status ? ending_ : for_others;
  const proto::Leave leave{told.status,       call_queue_.progress().first_missing,
                           told.text,         told.ranks,
                           told.reducer,      told.call,
                           roster_.goes_on(), view_.departed};
  for (size_t reducer = 0; reducer < peers_.size(); ++reducer) {
    if (peers_[reducer].is_up()) io_.send(reducer, leave);
  }
  failing_since_ = now_;
  fail_calls(ending_);
}

// Only the first failure counts.
void Membership::fail_calls(const Failure& why) {
  if (!failure_) {
    failure_ = why;
    failing_since_ = now_;
  }
  fail_calls_if_ready();
}

void Membership::fail_calls_if_ready() {
  // A longer queue would have held up the heartbeats too, and had this rank taken for dead.
  if (!failure_ || (!io_.are_buffers_free() && now_ - failing_since_ < settings_.silence)) return;
  const bool ends = phase_ == Phase::kEnding;
  if (ends) {
    phase_ = Phase::kEnded;
    roster_.set_ending(ending_);
  }
  if (ends || !call_queue_.has_failed()) call_queue_.fail(*failure_);
}

}  // namespace allsum::client
