#include "client/lib/core/watchdog.hpp"

#include <algorithm>
#include <utility>

#include "client/lib/core/diagnosis.hpp"
#include "common/base/text.hpp"

namespace allsum::client {
namespace {

using proto::Failure;
using proto::Status;

// A wrong address or job name looks like a late start, so users hear of one long before the timeout.
constexpr Duration kLateStart = std::chrono::seconds(10);

}  // namespace

Watchdog::Watchdog(const Settings& settings, std::span<const Link> links, Time now)
    : settings_(settings),
      links_(links),
      liveness_(settings, links),
      created_at_(now),
      fewest_absent_(settings.world_size),
      joining_moved_at_(now),
      first_missing_moved_at_(now),
      read_at_(now),
      stalled_since_(now) {}

std::optional<Failure> Watchdog::check(const Situation& situation, Time now) {
  if (situation.reads != last_.reads) read_at_ = now;
  const std::optional<std::string> loss = liveness_.check(situation.has_job_incarnation, read_at_, now);
  observe(situation, now);

  const Ledger::Progress& progress = situation.progress;
  if (progress.fault) return Failure{Status::kMismatch, *progress.fault};
  if (doom_) {
    const bool more_may_come = situation.running && progress.first_missing < doom_->chunks_summed &&
                               now - std::max(doom_->since, read_at_) <= settings_.silence;
    if (!more_may_come) return doom_->failure;
  } else if (loss) {
    return Failure{Status::kPeerLost, *loss};
  }
  if (!situation.started && now - joining_moved_at_ > settings_.join_timeout)
    return explain_late_start(settings_, links_, settings_.join_timeout);
  if (progress.oldest_call && now - first_missing_moved_at_ > settings_.timeout)
    return explain_call_timeout(settings_, links_, *progress.oldest_call);
  return std::nullopt;
}

std::optional<std::string> Watchdog::take_warning(Time now) {
  if (doom_) return std::nullopt;
  if (!last_.started && now - created_at_ > kLateStart && !std::exchange(has_warned_of_start_, true)) {
    return cat(explain_late_start(settings_, links_, kLateStart).text, "; waiting for up to ",
               format_seconds(settings_.join_timeout));
  }
  if (const proto::Ranks stalled = ranks_to_blame_for_stalls(links_);
      !stalled.empty() && std::exchange(named_as_stalled_, stalled) != stalled) {
    return describe_stall(stalled);
  }
  return liveness_.take_warning();
}

void Watchdog::observe(const Situation& situation, Time now) {
  const Ledger::Progress& progress = situation.progress;
  if (progress.first_missing != last_.progress.first_missing || !last_.progress.oldest_call)
    first_missing_moved_at_ = now;
  // Only getting further than before counts, or lanes that fail again and again would never time out.
  if (situation.opening_steps > most_opening_steps_) {
    most_opening_steps_ = situation.opening_steps;
    joining_moved_at_ = now;
  }

  const bool moved = progress.first_unanswered != last_.progress.first_unanswered ||
                     last_.progress.first_unanswered == last_.progress.next_to_send;
  const auto all_have_sent = [&](const Link& link) {
    return link.report && link.report->min_next_to_send > progress.first_unanswered;
  };
  // A missing rank holds up the others' answers too, and no reducer is to blame for that.
  if (moved || !situation.running || liveness_.misses_a_rank() || std::ranges::none_of(links_, all_have_sent))
    stalled_since_ = now;
  last_ = situation;
  if (liveness_.has_silent_rank()) missed_a_rank_until_ = now + settings_.silence;
  if (is_held_up(now)) held_up_at_ = now;
}

// Whether a pause or an outage, which the job outlives, may keep another rank from its results.
bool Watchdog::is_held_up(Time now) const {
  const Duration waited = now - others_moved_at_;
  if (liveness_.has_silent_rank()) return waited < settings_.timeout;
  // A pool that has closed every connection is not merely out of reach.
  const auto may_serve_again = [](const Link& link) { return link.report || link.is_parked; };
  return !last_.running && std::ranges::any_of(links_, may_serve_again) &&
         waited < std::min(settings_.host_silence, settings_.timeout);
}

bool Watchdog::is_stalled(Time now) const {
  // A little longer than the silence limit, so that plain silence is noticed first and called by its name.
  return !doom_ && now - stalled_since_ > settings_.silence + proto::heartbeat_interval(settings_.silence);
}

bool Watchdog::may_leave(uint64_t first_missing, Time now) const {
  const bool has_pool =
      std::ranges::any_of(links_, [](const Link& link) { return link.state == Link::State::kUp; });
  // Long enough for another rank to find its reducer silent and recover.
  const Duration patience = (has_pool ? 3 : 1) * settings_.silence;
  return min_first_missing_ >= first_missing || now - std::max(others_moved_at_, held_up_at_) > patience;
}

void Watchdog::on_report(const Link& link, const proto::Report& report, Time now) {
  liveness_.on_report(link, report, now);
  if (report.absent.size() < fewest_absent_) {
    fewest_absent_ = report.absent.size();
    joining_moved_at_ = now;
  }
  if (report.min_first_missing <= min_first_missing_) return;
  min_first_missing_ = report.min_first_missing;
  others_moved_at_ = now;
  named_as_stalled_.clear();
}

void Watchdog::on_leave(const proto::Leave& leave, Time now) {
  const Status status = proto::is_fatal(leave.status) ? leave.status : Status::kPeerLost;
  if (!doom_) doom_ = Doom{{status, printable(leave.reason)}, 0, now, leave.status == Status::kOk};
  doom_->chunks_summed = std::max(doom_->chunks_summed, leave.first_missing);
}

}  // namespace allsum::client
