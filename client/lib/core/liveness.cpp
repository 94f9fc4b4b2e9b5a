#include "client/lib/core/liveness.hpp"

#include <algorithm>
#include <utility>

#include "common/base/text.hpp"

namespace allsum::client {
namespace {

using proto::Ranks;
using proto::Report;

// How long a rank whose connections have closed gets to dial again. A living one does so at once.
constexpr Duration kRedialGrace = std::chrono::seconds(1);

}  // namespace

void Liveness::on_report(const ReducerPeer& peer, const Report& report, Time now) {
  for (const uint16_t rank : report.closed) {
    if (!peer.report || !peer.report->closed.contains(rank)) closed_at_[rank] = now;
  }
  // Other reducers show a dead rank as alive until they find it unreachable, which takes two silence limits.
  // So only a later report proves that the process has outlived its connection.
  std::erase_if(closed_at_, [&](const auto& entry) {
    return now - entry.second > 2 * settings_.silence && shows_alive(report, entry.first);
  });
}

// Or they would seem to have come back, which gives the other suspects more time.
void Liveness::on_departed(const Ranks& ranks) {
  if (suspicion_) suspicion_->ranks = without(suspicion_->ranks, ranks);
  if (suspicion_ && suspicion_->ranks.empty()) suspicion_.reset();
}

std::optional<Liveness::Suspicion> Liveness::suspect(bool all_have_met) const {
  const Ranks closed = diagnosis_.ranks_shown_alive_nowhere(&Report::closed);
  Ranks ended = closed;
  std::erase_if(ended, [this](uint16_t rank) { return !closed_at_.contains(rank); });
  if (!ended.empty()) return Suspicion{ended, Evidence::kConnectionsClosed, kRedialGrace};

  // The margin gives a host that is back just within its limit the time to dial.
  const Duration limit =
      std::max(settings_.host_silence, settings_.silence) + std::min(kRedialGrace, settings_.silence * 3 / 5);
  // A reducer has already waited one silence limit when it reports a rank as unreachable.
  const Ranks unreachable = diagnosis_.ranks_shown_alive_nowhere(&Report::unreachable);
  if (!unreachable.empty())
    return Suspicion{unreachable, Evidence::kHostUnreachable, limit - settings_.silence};
  // A restarted reducer cannot know whether a rank ended while it was down, and reports it as absent.
  const Ranks absent =
      union_of(closed, all_have_met ? diagnosis_.ranks_shown_alive_nowhere(&Report::absent) : Ranks());
  if (!absent.empty()) return Suspicion{absent, Evidence::kNeverCameBack, limit};
  return std::nullopt;
}

std::string Liveness::describe(Evidence evidence) const {
  if (evidence == Evidence::kConnectionsClosed) return "the process has ended or its connections were reset";
  const std::string too_long =
      cat("for over ", format_seconds(settings_.host_silence), " (ALLSUM_HOST_SILENCE)");
  if (evidence == Evidence::kNeverCameBack) return "not back at any reducer " + too_long;
  return cat("silent ", too_long, "; its host is down, or cut off from the pool");
}

std::optional<proto::Failure> Liveness::check(bool all_have_met, Time last_read_at, Time now) {
  silent_ = diagnosis_.unheard_ranks(&Report::silent);
  const std::optional<Suspicion> before = std::exchange(suspicion_, suspect(all_have_met));
  std::erase_if(missing_since_, [this](const auto& entry) {
    return !suspicion_ || !suspicion_->ranks.contains(entry.first);
  });
  if (!suspicion_) return std::nullopt;
  for (const uint16_t rank : suspicion_->ranks) missing_since_.try_emplace(rank, now);
  // After an outage hosts come back one by one, so each that returns restarts the grace period of the rest.
  if (!before || suspicion_->ranks.size() < before->ranks.size() || suspicion_->grace < before->grace)
    suspected_since_ = now;

  const Duration grace = suspicion_->grace;
  // Trust a report of a lost rank only from a reducer that has spoken since: one that froze right after its
  // report could not withdraw it.
  const auto has_spoken_since = [&](const ReducerPeer& peer) {
    return peer.report && peer.last_heard > suspected_since_ + grace / 2;
  };
  // While results are still arriving, they are taken first. Each delays the verdict by only half a second.
  if (now - suspected_since_ <= grace || now - last_read_at <= kRedialGrace / 2 ||
      std::ranges::none_of(diagnosis_.peers, has_spoken_since)) {
    return std::nullopt;
  }
  Ranks lost = suspicion_->ranks;
  std::erase_if(lost, [&](uint16_t rank) { return now - missing_since_[rank] <= grace; });
  if (lost.empty()) return std::nullopt;
  return proto::Failure{
      .status = proto::Status::kPeerLost,
      .text = cat("lost ", settings_.labels.format(lost), ": ", describe(suspicion_->evidence),
                  grace > kRedialGrace ? diagnosis_.describe_unasked_reducer() : ""),
      .ranks = lost};
}

std::optional<std::string> Liveness::take_warning() {
  Ranks newly_silent = silent_;
  std::erase_if(newly_silent,
                [this](uint16_t rank) { return rank == settings_.rank || warned_silent_.contains(rank); });
  warned_silent_ = silent_;
  if (newly_silent.empty()) return std::nullopt;
  return describe_wait_for(diagnosis_.describe_silence(newly_silent), settings_);
}

}  // namespace allsum::client
