#include "client/lib/core/failure_detector.hpp"

#include <algorithm>
#include <utility>

#include "common/base/text.hpp"

namespace allsum::client {
namespace {

using proto::Failure;
using proto::Status;

// A wrong address or job name looks like a late start, so users hear of one long before the timeout.
constexpr Duration kLateStart = std::chrono::seconds(10);

}  // namespace

FailureDetector::FailureDetector(const Diagnosis& diagnosis, Time now)
    : settings_(diagnosis.settings), diagnosis_(diagnosis), liveness_(diagnosis), created_at_(now) {}

std::optional<FailureDetector::Verdict> FailureDetector::check(const LocalState& state, Time now) {
  if (state.reads != previous_.reads) last_read_at_ = now;
  const std::optional<Failure> loss = liveness_.check(state.has_job_incarnation, last_read_at_, now);
  observe(state, now);

  const CallQueue::Progress& progress = state.progress;
  if (progress.fault) return Verdict{*progress.fault};
  if (auto verdict = check_ranks(state, loss, now)) return verdict;
  if (!state.started && now - join_progress_at_ > settings_.join_timeout)
    return Verdict{diagnosis_.explain_late_start(settings_.join_timeout)};
  if (progress.oldest_call && now - call_progress_at_ > settings_.timeout)
    return Verdict{diagnosis_.explain_call_timeout(*progress.oldest_call)};
  return std::nullopt;
}

std::optional<FailureDetector::Verdict> FailureDetector::check_ranks(const LocalState& state,
                                                                     const std::optional<Failure>& loss,
                                                                     Time now) const {
  if (!peer_exit_) {
    if (loss) return Verdict{*loss, loss->ranks};
    if (auto verdict = check_silent_ranks(state.progress)) return verdict;
    // A reducer passes on only the first Leave.
    const proto::Ranks left = has_departures_ ? diagnosis_.reported(&proto::Report::left) : proto::Ranks();
    if (left.empty()) return std::nullopt;
    return Verdict{
        {.status = Status::kPeerLost, .text = settings_.labels.format(left) + " left", .ranks = left}, left};
  }
  Verdict verdict = peer_exit_->verdict;
  const uint64_t summed = peer_exit_->chunks_summed;
  const uint64_t held = state.progress.first_missing;
  verdict.leaves_nothing_to_fetch = verdict.failure.is_close && held >= summed && !has_departures_;
  // Settling closes every rank's lanes, with results in them that perhaps no survivor could pass on.
  const bool settles_soon =
      settings_.settles && !verdict.gone.empty() && !verdict.leaves_nothing_to_fetch && !loss;
  const bool more_may_come = state.running && !has_departures_ &&
                             (held < summed || (settles_soon && min_first_missing_ < summed)) &&
                             now - std::max(peer_exit_->since, last_read_at_) <= settings_.silence;
  return more_may_come ? std::nullopt : std::optional(verdict);
}

std::optional<FailureDetector::Verdict> FailureDetector::check_silent_ranks(
    const CallQueue::Progress& progress) const {
  if (!settings_.settles || !liveness_.has_silent_rank()) return std::nullopt;
  const proto::Ranks cut_off = diagnosis_.ranks_shown_alive_nowhere(&proto::Report::silent);
  proto::Ranks ranks = without(liveness_.silent_ranks(), {settings_.rank});
  std::erase_if(ranks, [&](uint16_t rank) {
    const bool holds_up_settling = has_departures_ && progress.oldest_call && !cut_off.contains(rank);
    return is_waited_for(rank, holds_up_settling, progress.calls_begun, settings_);
  });
  if (ranks.empty()) return std::nullopt;
  return Verdict{{.status = Status::kPeerLost,
                  .text = cat("lost ", settings_.labels.format(ranks), ": silent for ",
                              format_seconds(settings_.silence), " while the job changes"),
                  .ranks = ranks},
                 ranks};
}

void FailureDetector::on_departed(const proto::Ranks& ranks) {
  has_departures_ = true;
  liveness_.on_departed(ranks);
  if (peer_exit_ && !peer_exit_->verdict.gone.empty() && without(peer_exit_->verdict.gone, ranks).empty())
    peer_exit_.reset();
}

std::optional<std::string> FailureDetector::take_warning(Time now) {
  if (peer_exit_) return std::nullopt;
  if (!previous_.started && !settings_.rail && now - created_at_ > kLateStart &&
      !std::exchange(has_warned_of_start_, true)) {
    return cat(diagnosis_.explain_late_start(kLateStart).text, "; waiting for up to ",
               format_seconds(settings_.join_timeout));
  }
  if (const proto::Ranks stalled = diagnosis_.ranks_to_blame_for_stalls();
      !stalled.empty() && std::exchange(warned_stalled_, stalled) != stalled) {
    return diagnosis_.describe_stall(stalled);
  }
  return settings_.rail ? std::nullopt : liveness_.take_warning();
}

void FailureDetector::observe(const LocalState& state, Time now) {
  const CallQueue::Progress& progress = state.progress;
  if (progress.first_missing != previous_.progress.first_missing || !previous_.progress.oldest_call)
    call_progress_at_ = now;
  // Only an attempt that gets further than any before counts as progress. Otherwise lanes that fail again and
  // again would never time out.
  if (state.opening_steps > most_opening_steps_) {
    most_opening_steps_ = state.opening_steps;
    join_progress_at_ = now;
  }

  const bool moved = progress.first_unanswered != previous_.progress.first_unanswered ||
                     previous_.progress.first_unanswered == previous_.progress.next_to_send;
  const auto all_have_sent = [&](const ReducerPeer& peer) {
    return peer.report && peer.report->min_next_to_send > progress.first_unanswered;
  };
  // A missing rank holds up the others' answers too, and no reducer is to blame for that.
  if (moved || !state.running || liveness_.has_missing_rank() ||
      std::ranges::none_of(diagnosis_.peers, all_have_sent))
    stalled_since_ = now;
  previous_ = state;
  if (liveness_.has_silent_rank()) silent_rank_recent_until_ = now + settings_.silence;
  if (are_peers_blocked(now)) peers_blocked_at_ = now;
}

// Whether a pause or an outage, which the job outlives, may keep another rank from its results.
bool FailureDetector::are_peers_blocked(Time now) const {
  const Duration waited = now - peer_progress_at_;
  if (liveness_.has_silent_rank()) return waited < settings_.timeout;
  // A pool that has closed every connection is gone, not merely out of reach, and is not waited for.
  const auto may_serve_again = [](const ReducerPeer& peer) { return peer.report || peer.is_parked; };
  return !previous_.running && std::ranges::any_of(diagnosis_.peers, may_serve_again) &&
         waited < std::min(settings_.host_silence, settings_.timeout);
}

bool FailureDetector::is_stalled(Time now) const {
  // A little over the silence limit, so that a silent reducer is reported as silent and not as stalled.
  return !peer_exit_ &&
         now - stalled_since_ > settings_.silence + proto::heartbeat_interval(settings_.silence);
}

bool FailureDetector::may_leave(uint64_t first_missing, Time now) const {
  const bool has_pool = std::ranges::any_of(diagnosis_.peers, &ReducerPeer::is_up);
  // Long enough for another rank to find its reducer silent and recover.
  const Duration limit = (has_pool ? 3 : 1) * settings_.silence;
  return min_first_missing_ >= first_missing || now - std::max(peer_progress_at_, peers_blocked_at_) > limit;
}

void FailureDetector::on_report(const ReducerPeer& peer, const proto::Report& report, Time now) {
  liveness_.on_report(peer, report, now);
  if (report.absent.size() < fewest_absent_) {
    fewest_absent_ = report.absent.size();
    join_progress_at_ = now;
  }
  if (report.min_first_missing <= min_first_missing_) return;
  min_first_missing_ = report.min_first_missing;
  peer_progress_at_ = now;
  warned_stalled_.clear();
}

void FailureDetector::on_leave(const proto::Leave& leave, Time now) {
  const Status status = proto::is_fatal(leave.status) ? leave.status : Status::kPeerLost;
  const Failure failure{status,     printable(leave.reason),    false, leave.ranks, leave.reducer,
                        leave.call, leave.status == Status::kOk};
  const proto::Ranks gone = status == Status::kPeerLost && leave.rank < settings_.world_size
                                ? proto::Ranks{leave.rank}
                                : proto::Ranks();
  if (!peer_exit_) peer_exit_ = PeerExit{{failure, gone, leave.goes_on ? proto::Ranks() : gone}, 0, now};
  peer_exit_->chunks_summed = std::max(peer_exit_->chunks_summed, leave.first_missing);
}

}  // namespace allsum::client
