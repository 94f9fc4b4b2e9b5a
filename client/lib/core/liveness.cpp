#include "client/lib/core/liveness.hpp"

#include <algorithm>
#include <utility>

#include "client/lib/core/diagnosis.hpp"
#include "common/base/text.hpp"

namespace allsum::client {
namespace {

using proto::Ranks;
using proto::Report;

// A living rank whose connection is reset dials again at once.
constexpr Duration kRedialGrace = std::chrono::seconds(1);

}  // namespace

void Liveness::on_report(const ReducerPeer& peer, const Report& report, Time now) {
  for (const uint16_t rank : report.closed) {
    if (!peer.report || !peer.report->closed.contains(rank)) closed_at_[rank] = now;
  }
  // A reducer vouches for a dead rank until it finds it unreachable, so only a later report shows that the
  // process has outlived its connection.
  std::erase_if(closed_at_, [&](const auto& entry) {
    return now - entry.second > 2 * settings_.silence && shows_alive(report, entry.first);
  });
}

std::optional<Liveness::Suspicion> Liveness::suspect(bool all_have_met) const {
  const Ranks closed = ranks_shown_alive_nowhere(peers_, &Report::closed);
  Ranks ended = closed;
  std::erase_if(ended, [this](uint16_t rank) { return !closed_at_.contains(rank); });
  if (!ended.empty())
    return Suspicion{ended, "the process has ended or its connections were reset", kRedialGrace};

  // A host that is back just in time still has to dial.
  const Duration limit = std::max(settings_.host_silence, settings_.silence) + settings_.silence * 3 / 5;
  const std::string too_long =
      cat("for over ", format_seconds(settings_.host_silence), " (ALLSUM_HOST_SILENCE)");
  // The reducers have waited one silence limit before they say so.
  const Ranks unreachable = ranks_shown_alive_nowhere(peers_, &Report::unreachable);
  if (!unreachable.empty()) {
    return Suspicion{unreachable, cat("silent ", too_long, "; its host is down, or cut off from the pool"),
                     limit - settings_.silence};
  }
  // A restarted reducer cannot know whether a rank ended while it was down.
  const Ranks absent =
      proto::union_of(closed, all_have_met ? ranks_shown_alive_nowhere(peers_, &Report::absent) : Ranks());
  if (!absent.empty()) return Suspicion{absent, "not back at any reducer " + too_long, limit};
  return std::nullopt;
}

std::optional<proto::Failure> Liveness::check(bool all_have_met, Time last_read_at, Time now) {
  silent_ = unheard_ranks(peers_, &Report::silent);
  const std::optional<Suspicion> before = std::exchange(suspicion_, suspect(all_have_met));
  std::erase_if(missing_since_, [this](const auto& entry) {
    return !suspicion_ || !suspicion_->ranks.contains(entry.first);
  });
  if (!suspicion_) return std::nullopt;
  for (const uint16_t rank : suspicion_->ranks) missing_since_.try_emplace(rank, now);
  // After an outage hosts come back one by one, and each that does gives the rest more time.
  if (!before || suspicion_->ranks.size() < before->ranks.size() || suspicion_->grace < before->grace)
    suspected_since_ = now;

  const Duration grace = suspicion_->grace;
  // Only a reducer that has spoken since is believed: one that froze after its report could not take it back.
  const auto repeats_it = [&](const ReducerPeer& peer) {
    return peer.report && peer.last_heard > suspected_since_ + grace / 2;
  };
  // Sums that are still coming are taken first, but a late one does not renew the whole grace.
  if (now - suspected_since_ <= grace || now - last_read_at <= kRedialGrace / 2 ||
      std::ranges::none_of(peers_, repeats_it)) {
    return std::nullopt;
  }
  Ranks lost = suspicion_->ranks;
  std::erase_if(lost, [&](uint16_t rank) { return now - missing_since_[rank] <= grace; });
  if (lost.empty()) return std::nullopt;
  return proto::Failure{.status = proto::Status::kPeerLost,
                        .text = cat("lost ", settings_.labels.format(lost), ": ", suspicion_->cause,
                                    grace > kRedialGrace ? describe_unasked_reducer(settings_, peers_) : ""),
                        .ranks = lost};
}

std::optional<std::string> Liveness::take_warning() {
  Ranks newly_silent = silent_;
  std::erase_if(newly_silent,
                [this](uint16_t rank) { return rank == settings_.rank || warned_silent_.contains(rank); });
  warned_silent_ = silent_;
  if (newly_silent.empty()) return std::nullopt;
  return cat("no heartbeat for ", format_seconds(settings_.silence), "; waiting for ",
             describe_silence(settings_, peers_, newly_silent));
}

}  // namespace allsum::client
