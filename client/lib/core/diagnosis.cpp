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

proto::Failure explain_lost_pool(const CoreSettings& settings, std::span<const ReducerPeer> peers) {
  proto::Failure failure{
      .status = Status::kPoolLost, .text = "no reducer could serve all ranks", .reducer = 0};
  for (size_t index = 0; index < peers.size(); ++index) {
    const std::optional<Report>& report = peers[index].report;
    const Ranks missing =
        report ? union_of(union_of(report->absent, report->closed), report->silent) : Ranks();
    failure.ranks = union_of(failure.ranks, missing);
    if (index >= kMostNamed) continue;
    failure.text +=
        cat("; ", settings.reducers[index], ": ",
            missing.empty() ? peers[index].last_error : "not reached by " + settings.labels.format(missing));
  }
  if (peers.size() > kMostNamed) failure.text += cat("; and ", peers.size() - kMostNamed, " more");
  return failure;
}

proto::Failure timed_out(std::string text, Ranks ranks) {
  return {.status = Status::kTimedOut, .text = std::move(text), .ranks = std::move(ranks)};
}

proto::Failure explain_no_start(const CoreSettings& settings, std::span<const ReducerPeer> peers) {
  const Ranks absent = unheard_ranks(peers, &Report::absent);
  if (absent.empty()) return explain_lost_pool(settings, peers);
  // Labels are not numbered within this communicator, so its size would mislead beside them.
  const std::string of_all = settings.labels.labels.empty() ? cat(" of ", settings.world_size) : "";
  return timed_out(cat(settings.labels.format(absent), of_all, " did not join (",
                       settings.labels.format(complement_of(absent, settings.world_size)),
                       " did); check that all ranks have the same ALLSUM_JOB and ALLSUM_SERVERS"),
                   absent);
}

proto::Failure explain_no_progress(const CoreSettings& settings, std::span<const ReducerPeer> peers,
                                   uint64_t call) {
  if (const Ranks silent = unheard_ranks(peers, &Report::silent); !silent.empty())
    return timed_out("still waiting for " + describe_silence(settings, peers, silent), silent);
  if (const Ranks stalled = commonly_stalled(peers, names_a_stall); !stalled.empty())
    return timed_out(describe_stall(settings, stalled), stalled);
  for (const ReducerPeer& peer : peers) {
    const auto& report = peer.report;
    const bool hears_all =
        report && report->absent.empty() && report->closed.empty() && report->silent.empty();
    if (hears_all && report->min_calls < call && !report->behind.empty())
      return timed_out(cat("still waiting for ", settings.labels.format(report->behind), " to make it"),
                       report->behind);
  }
  return explain_lost_pool(settings, peers);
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

Ranks ranks_shown_alive_nowhere(std::span<const ReducerPeer> peers, RankList list) {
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
  const Ranks cut_off = ranks_shown_alive_nowhere(peers, &Report::silent);
  Ranks stopped;
  Ranks unreachable;
  for (const uint16_t rank : ranks) (cut_off.contains(rank) ? unreachable : stopped).push_back(rank);
  std::string text =
      stopped.empty() ? "" : settings.labels.format(stopped) + ", whose process seems to be stopped";
  if (unreachable.empty()) return text;
  return cat(text, text.empty() ? "" : ", and ", settings.labels.format(unreachable),
             ", whose host is down or cut off from the pool", describe_unasked_reducer(settings, peers));
}

std::string describe_stall(const CoreSettings& settings, const Ranks& ranks) {
  return cat("no data gets through between ", settings.labels.format(ranks),
             " and the pool, though heartbeats do; check the MTU of that host and its link");
}

std::string describe_stall_at(const CoreSettings& settings, const ReducerPeer& peer) {
  return cat("it answers heartbeats, but no data gets through",
             peer.stalled.empty() ? "" : " between it and " + settings.labels.format(peer.stalled));
}

std::string describe_unasked_reducer(const CoreSettings& settings, std::span<const ReducerPeer> peers) {
  const auto unasked = std::ranges::find_if(peers, [](const ReducerPeer& peer) { return !peer.report; });
  if (unasked == peers.end()) return {};
  return cat("; rank ", settings.labels.of(settings.rank), " cannot ask reducer ",
             settings.reducers[unasked - peers.begin()], " (", unasked->last_error, ")");
}

proto::Failure explain_refusals(const CoreSettings& settings, std::span<const ReducerPeer> peers) {
  std::string text;
  for (size_t index = 0; index < std::min(peers.size(), kMostNamed); ++index)
    text += cat(index == 0 ? "" : "; ", "reducer ", settings.reducers[index], " ", peers[index].last_error);
  if (peers.size() > kMostNamed) text += cat("; and so did the other ", peers.size() - kMostNamed);
  return {.status = Status::kRefused, .text = text, .reducer = 0};
}

proto::Failure explain_late_start(const CoreSettings& settings, std::span<const ReducerPeer> peers,
                                  Duration waited) {
  proto::Failure failure = explain_no_start(settings, peers);
  failure.text =
      cat("job ", quote(settings.job), " did not start within ", format_seconds(waited), ": ", failure.text);
  return failure;
}

proto::Failure explain_call_timeout(const CoreSettings& settings, std::span<const ReducerPeer> peers,
                                    const proto::Call& call) {
  proto::Failure failure = explain_no_progress(settings, peers, call.number);
  failure.text = cat("call ", call.number, ", ", describe(call, settings.labels), ", made no progress for ",
                     format_seconds(settings.timeout), " (ALLSUM_TIMEOUT): ", failure.text);
  failure.call = call.number;
  return failure;
}

}  // namespace allsum::client
