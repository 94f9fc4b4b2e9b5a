#include "client/lib/core/diagnosis.hpp"

#include <algorithm>
#include <optional>
#include <vector>

#include "common/base/text.hpp"

namespace allsum::client {
namespace {

using proto::Ranks;
using proto::Report;
using proto::Status;

constexpr size_t kMostNamed = 6;  // reducers in one message

bool lacks(const Report& report, uint16_t rank) {
  return report.absent.contains(rank) || report.closed.contains(rank) || report.silent.contains(rank);
}

bool names_a_stall(const ReducerPeer& peer) { return !peer.stalled.empty(); }

// The ranks that every link with an opinion finds stalled.
Ranks commonly_stalled(std::span<const ReducerPeer> peers, bool (*has_opinion)(const ReducerPeer&)) {
  std::optional<Ranks> ranks;
  for (const ReducerPeer& peer : peers) {
    if (!has_opinion(peer)) continue;
    if (!ranks) ranks = peer.stalled;
    std::erase_if(*ranks, [&peer](uint16_t rank) { return !peer.stalled.contains(rank); });
  }
  return ranks.value_or(Ranks());
}

std::string describe_pool(const CoreSettings& settings, std::span<const ReducerPeer> peers) {
  std::string text = "no reducer could serve all ranks";
  for (size_t index = 0; index < std::min(peers.size(), kMostNamed); ++index) {
    const ReducerPeer& peer = peers[index];
    std::vector<uint16_t> missing;
    for (uint16_t rank = 0; peer.report && rank < settings.world_size; ++rank) {
      if (lacks(*peer.report, rank)) missing.push_back(rank);
    }
    text += cat("; ", settings.reducers[index], ": ",
                missing.empty() ? peer.trouble : "not reached by " + format_ranks(missing));
  }
  return peers.size() > kMostNamed ? cat(text, "; and ", peers.size() - kMostNamed, " more") : text;
}

}  // namespace

bool shows_alive(const Report& report, uint16_t rank) {
  return !report.absent.contains(rank) && !report.closed.contains(rank) && !report.unreachable.contains(rank);
}

Ranks unheard_ranks(std::span<const ReducerPeer> peers, RankList list) {
  Ranks ranks;
  for (const ReducerPeer& peer : peers) {
    if (peer.report) ranks = proto::union_of(ranks, (*peer.report).*list);
  }
  for (const ReducerPeer& peer : peers)
    std::erase_if(ranks, [&peer](uint16_t rank) { return peer.report && !lacks(*peer.report, rank); });
  return ranks;
}

Ranks ranks_with_no_sign_of_life(std::span<const ReducerPeer> peers, RankList list) {
  Ranks ranks = unheard_ranks(peers, list);
  for (const ReducerPeer& peer : peers)
    std::erase_if(ranks, [&peer](uint16_t rank) { return peer.report && shows_alive(*peer.report, rank); });
  return ranks;
}

Ranks ranks_stalled_everywhere(std::span<const ReducerPeer> peers) {
  return commonly_stalled(peers, [](const ReducerPeer& peer) { return peer.report.has_value(); });
}

Ranks ranks_to_blame_for_stalls(std::span<const ReducerPeer> peers) {
  return std::ranges::count_if(peers, names_a_stall) > 1 ? commonly_stalled(peers, names_a_stall)
                                                         : ranks_stalled_everywhere(peers);
}

std::string describe_silence(const CoreSettings& settings, std::span<const ReducerPeer> peers,
                             const Ranks& ranks) {
  const Ranks dark = ranks_with_no_sign_of_life(peers, &Report::silent);
  Ranks stopped;
  Ranks unreachable;
  for (const uint16_t rank : ranks) (dark.contains(rank) ? unreachable : stopped).push_back(rank);
  std::string text = stopped.empty() ? "" : format_ranks(stopped) + ", whose process seems to be stopped";
  if (unreachable.empty()) return text;
  return cat(text, text.empty() ? "" : ", and ", format_ranks(unreachable),
             ", whose host is down or cut off from the pool", describe_blind_spot(settings, peers));
}

std::string describe_stall(const Ranks& ranks) {
  return cat("no data gets through between ", format_ranks(ranks),
             " and the pool, though heartbeats do; check the MTU of that host and its link");
}

std::string describe_stall_at(const ReducerPeer& peer) {
  return cat("it answers heartbeats, but no data gets through",
             peer.stalled.empty() ? "" : " between it and " + format_ranks(peer.stalled));
}

std::string describe_blind_spot(const CoreSettings& settings, std::span<const ReducerPeer> peers) {
  const auto unasked = std::ranges::find_if(peers, [](const ReducerPeer& peer) { return !peer.report; });
  if (unasked == peers.end()) return {};
  return cat("; rank ", settings.rank, " cannot ask reducer ", settings.reducers[unasked - peers.begin()],
             " (", unasked->trouble, ")");
}

proto::Failure explain_refusals(const CoreSettings& settings, std::span<const ReducerPeer> peers) {
  std::string text;
  for (size_t index = 0; index < std::min(peers.size(), kMostNamed); ++index)
    text += cat(index == 0 ? "" : "; ", "reducer ", settings.reducers[index], " ", peers[index].trouble);
  if (peers.size() > kMostNamed) text += cat("; and so did the other ", peers.size() - kMostNamed);
  return {Status::kRefused, text};
}

proto::Failure explain_late_start(const CoreSettings& settings, std::span<const ReducerPeer> peers,
                                  Duration waited) {
  const std::string start =
      cat("job ", quote(settings.job), " did not start within ", format_seconds(waited), ": ");
  const Ranks absent = unheard_ranks(peers, &Report::absent);
  if (absent.empty()) return {Status::kPoolLost, start + describe_pool(settings, peers)};
  std::vector<uint16_t> arrived;
  for (uint16_t rank = 0; rank < settings.world_size; ++rank) {
    if (!absent.contains(rank)) arrived.push_back(rank);
  }
  return {Status::kTimedOut, cat(start, format_ranks(absent), " of ", settings.world_size, " did not join (",
                                 format_ranks(arrived),
                                 " did); check that all ranks have the same ALLSUM_JOB and ALLSUM_SERVERS")};
}

proto::Failure explain_call_timeout(const CoreSettings& settings, std::span<const ReducerPeer> peers,
                                    const proto::Call& call) {
  const std::string start = cat("call ", call.number, ", ", proto::describe(call), ", made no progress for ",
                                format_seconds(settings.timeout), " (ALLSUM_TIMEOUT): ");
  if (const Ranks silent = unheard_ranks(peers, &Report::silent); !silent.empty())
    return {Status::kTimedOut, cat(start, "still waiting for ", describe_silence(settings, peers, silent))};
  const Ranks stalled = commonly_stalled(peers, names_a_stall);
  if (!stalled.empty()) return {Status::kTimedOut, start + describe_stall(stalled)};
  for (const ReducerPeer& peer : peers) {
    const auto& report = peer.report;
    const bool hears_all =
        report && report->absent.empty() && report->closed.empty() && report->silent.empty();
    if (hears_all && report->min_calls < call.number && !report->behind.empty()) {
      return {Status::kTimedOut,
              cat(start, "still waiting for ", format_ranks(report->behind), " to make it")};
    }
  }
  return {Status::kPoolLost, start + describe_pool(settings, peers)};
}

}  // namespace allsum::client
