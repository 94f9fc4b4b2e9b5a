#include "client/core/watchdog.hpp"

#include <algorithm>
#include <utility>

#include "client/core/diagnosis.hpp"
#include "proto/text.hpp"

namespace allsum::client {
namespace {

using proto::Failure;
using proto::Status;
using proto::Time;

// A wrong address or job name looks like a late start, so users hear of one long before the timeout.
constexpr proto::Duration kLateStart = std::chrono::seconds(10);
constexpr int kPoisonStrikes = 3;
// A reducer that dies this soon after it was sent a chunk may have died of it.
constexpr proto::Duration kPoisonDelay = std::chrono::milliseconds(500);

}  // namespace

Watchdog::Watchdog(const Settings& settings, std::span<const Link> links, Time now)
    : settings_(settings),
      links_(links),
      created_at_(now),
      done_moved_at_(now),
      read_at_(now),
      stalled_since_(now),
      exposed_at_(now) {}

std::optional<Failure> Watchdog::check(const Situation& situation, Time now) {
  observe(situation, now);
  const Ledger::Progress& progress = situation.progress;
  if (progress.fault) return Failure{Status::kMismatch, *progress.fault};
  if (auto failure = check_other_ranks(situation, now)) return failure;
  if (!situation.started && now - created_at_ > settings_.join_timeout)
    return explain_late_start(settings_, links_, settings_.join_timeout);
  if (!progress.oldest_call) return std::nullopt;
  if (poison_strikes_ >= kPoisonStrikes && progress.done < poison_end_) {
    return Failure{Status::kPoolLost,
                   proto::cat(kPoisonStrikes, " reducers in a row died on being sent call ",
                              progress.oldest_call->number, ", ", proto::describe(*progress.oldest_call),
                              progress.calls > progress.oldest_call->number ? ", and those after it" : "",
                              "; the job stops to spare the rest of the pool")};
  }
  if (now - done_moved_at_ > settings_.timeout)
    return explain_call_timeout(settings_, links_, *progress.oldest_call);
  return std::nullopt;
}

std::optional<std::string> Watchdog::take_warning(Time now) {
  if (last_.started || now - created_at_ <= kLateStart || std::exchange(has_warned_, true))
    return std::nullopt;
  return proto::cat(explain_late_start(settings_, links_, kLateStart).text, "; waiting for up to ",
                    proto::format_seconds(settings_.join_timeout));
}

void Watchdog::observe(const Situation& situation, Time now) {
  const Ledger::Progress& progress = situation.progress;
  if (progress.done != last_.progress.done || !last_.progress.oldest_call) done_moved_at_ = now;
  if (situation.reads != last_.reads) read_at_ = now;

  const bool moved = progress.ack != last_.progress.ack || last_.progress.ack == last_.progress.offered;
  if (moved) exposed_at_ = now;
  const auto all_have_sent = [&](const Link& link) {
    return link.report && link.report->least_offered > progress.ack;
  };
  // A lost rank holds up the others' answers too, and no reducer is to blame for that.
  if (moved || !situation.running || suspected_since_ || std::ranges::none_of(links_, all_have_sent))
    stalled_since_ = now;
  last_ = situation;
}

std::optional<Failure> Watchdog::check_other_ranks(const Situation& situation, Time now) {
  const std::optional<Suspicion> suspicion = suspect_lost_ranks(settings_, links_);
  // On a large cluster ranks come back one by one, and each that does gives the rest more time.
  if (!suspicion) {
    suspected_since_.reset();
  } else if (!suspected_since_ || suspicion->ranks < suspects_) {
    suspected_since_ = now;
  }
  suspects_ = suspicion ? suspicion->ranks : 0;
  // A rank that ends a silence by redialling looks closed for a moment. That grace starts afresh.
  if (suspicion && suspicion->grace < std::exchange(grace_, suspicion->grace)) suspected_since_ = now;
  if (doom_) {
    const bool more_may_come = situation.running && situation.progress.done < doom_->chunks_summed &&
                               now - std::max(doom_->since, read_at_) <= settings_.silence;
    return more_may_come ? std::nullopt : std::optional(doom_->failure);
  }
  // A reducer that froze just after its report could not take it back.
  const auto stands_by_it = [this](const Link& link) {
    return link.report && link.heard > *suspected_since_ + grace_ / 2;
  };
  // Sums that are still coming are taken first, but a late one does not renew the whole grace.
  if (suspicion && now - *suspected_since_ > grace_ && now - read_at_ > grace_ / 2 &&
      std::ranges::any_of(links_, stands_by_it)) {
    return Failure{Status::kPeerLost, suspicion->text};
  }
  return situation.has_cohort ? check_absent_ranks(now) : std::nullopt;
}

// A restarted reducer cannot know that a rank ended while it was down. A live rank may need one silence limit
// to give up its old connection and another for a dial, and on a large cluster the ranks trickle in.
std::optional<Failure> Watchdog::check_absent_ranks(Time now) {
  const std::vector<uint16_t> absent = absent_ranks(links_);
  if (std::exchange(absent_, absent.size()) != absent.size()) absent_changed_at_ = now;
  const proto::Duration grace = 2 * settings_.silence;
  if (absent.empty() || now - std::max(absent_changed_at_, read_at_) <= grace) return std::nullopt;
  return Failure{Status::kPeerLost,
                 proto::cat("lost ", proto::format_ranks(absent), ": not back at any reducer ",
                            proto::format_seconds(grace), " after this rank was")};
}

bool Watchdog::is_stalled(Time now) const {
  // A little longer than the silence limit, so that plain silence is noticed first and called by its name.
  return !doom_ && now - stalled_since_ > settings_.silence + proto::pulse_interval(settings_.silence);
}

bool Watchdog::may_leave(uint64_t done, Time now) const {
  const bool has_pool =
      std::ranges::any_of(links_, [](const Link& link) { return link.state == Link::State::kUp; });
  // Long enough for another rank to find its reducer silent and recover.
  return least_done_ >= done || now - others_moved_at_ > (has_pool ? 3 : 1) * settings_.silence;
}

void Watchdog::on_report(const proto::Report& report, Time now) {
  if (report.least_done <= least_done_) return;
  least_done_ = report.least_done;
  others_moved_at_ = now;
}

void Watchdog::on_leave(const proto::Leave& leave, Time now) {
  const Status status = proto::is_fatal(leave.status) ? leave.status : Status::kPeerLost;
  if (!doom_) doom_ = Doom{{status, proto::printable(leave.reason)}, 0, now, leave.status == Status::kOk};
  doom_->chunks_summed = std::max(doom_->chunks_summed, leave.done);
}

void Watchdog::on_lanes_open(Time now) {
  exposed_at_ = stalled_since_ = now;
  poison_suspected_at_.reset();
}

void Watchdog::on_lanes_closed(const Ledger::Progress& progress, Time now) {
  stalled_since_ = now;
  // Any chunk in flight may be the one, so the count goes on while the chunks before it are answered.
  if (progress.done >= poison_end_) poison_strikes_ = 0;
  exposed_end_ = progress.offered;
  if (progress.offered > progress.done && now - exposed_at_ <= kPoisonDelay) poison_suspected_at_ = now;
}

void Watchdog::on_reducer_died(Time now) {
  if (poison_suspected_at_ && now - *poison_suspected_at_ <= kPoisonDelay) {
    poison_end_ = poison_strikes_ == 0 ? exposed_end_ : std::min(poison_end_, exposed_end_);
    ++poison_strikes_;
  }
  poison_suspected_at_.reset();
}

}  // namespace allsum::client
