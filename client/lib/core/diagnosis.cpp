#include "client/lib/core/diagnosis.hpp"

#include <algorithm>
#include <optional>

#include "common/base/text.hpp"

namespace allsum::client {
namespace {

using proto::Failure;
using proto::Ranks;
using proto::Report;
using proto::Status;

constexpr size_t kMostNamed = 6;  // reducers in one message

Ranks missing_ranks(const Report& report) {
  return union_of(union_of(report.absent, report.closed), report.silent);
}

bool names_a_stall(const ReducerPeer& peer) { return !peer.stalled.empty(); }

// The ranks that are reported as stalled by every reducer for which `has_opinion` holds.
Ranks commonly_stalled(const ReducerPeers& peers, bool (*has_opinion)(const ReducerPeer&)) {
  std::optional<Ranks> ranks;
  for (const ReducerPeer& peer : peers) {
    if (!has_opinion(peer)) continue;
    if (!ranks) ranks = peer.stalled;
    std::erase_if(*ranks, [&peer](uint16_t rank) { return !peer.stalled.contains(rank); });
  }
  return ranks.value_or(Ranks());
}

// Own reducers that have never been used are not listed, and are named only if there are no others.
proto::Failure explain_lost_pool(const CoreSettings& settings, const ReducerPeers& peers) {
  proto::Failure failure{
      .status = Status::kPoolLost, .text = "no reducer could serve all ranks", .reducer = 0};
  size_t count = 0;
  for (const ReducerPeer& peer : peers) {
    if (!peer.is_listed && (!settings.reducers.empty() || peer.is_duplicate)) continue;
    const Ranks missing = peer.report ? missing_ranks(*peer.report) : Ranks();
    failure.ranks = union_of(failure.ranks, missing);
    if (++count > kMostNamed) continue;
    failure.text +=
        cat("; ", peer.name, ": ",
            missing.empty() ? peer.why_lost() : "not reached by " + settings.labels.format(missing));
  }
  if (count > kMostNamed) failure.text += cat("; and ", count - kMostNamed, " more");
  return failure;
}

proto::Failure timed_out(std::string text, Ranks ranks) {
  return {.status = Status::kTimedOut, .text = std::move(text), .ranks = std::move(ranks)};
}

}  // namespace

bool shows_alive(const Report& report, uint16_t rank) {
  return !report.absent.contains(rank) && !report.closed.contains(rank) && !report.unreachable.contains(rank);
}

Failure as_seen_by_others(const Failure& why, const CoreSettings& settings) {
  Failure for_others =
      is_local(why.status) ? Failure{.status = Status::kPeerLost, .ranks = {settings.rank}} : why;
  for_others.text = cat("rank ", settings.labels.of(settings.rank), " gave up: ", why.text);
  return for_others;
}

Failure closed_after(uint64_t calls, const CoreSettings& settings) {
  return {.text = cat("rank ", settings.labels.of(settings.rank),
                      " has left: it closed its communicator after ", calls, " calls"),
          .ranks = {settings.rank},
          .is_close = true};
}

std::string describe_stopped(const Ranks& ranks, const CoreSettings& settings) {
  return settings.labels.format(ranks) + ", whose process seems to be stopped";
}

std::string describe_wait_for(const std::string& who, const CoreSettings& settings) {
  return cat("no heartbeat for ", format_seconds(settings.silence), "; waiting for ", who);
}

std::string describe_timeout(const proto::Call& call, const CoreSettings& settings) {
  const std::string what = call.number == 0
                               ? "an agreement with the other ranks"
                               : cat("call ", call.number, ", ", describe(call, settings.labels), ",");
  return cat(what, " made no progress for ", format_seconds(settings.timeout), " (ALLSUM_TIMEOUT): ");
}

bool Diagnosis::is_cut_off() const {
  return std::ranges::count_if(
             peers, [&](const ReducerPeer& peer) { return peer.has_been_used && !peer.colocated; }) > 1 &&
         std::ranges::all_of(peers, [&](const ReducerPeer& peer) { return !peer.report || peer.colocated; });
}

Ranks Diagnosis::reported(RankList list) const {
  Ranks ranks;
  for (const ReducerPeer& peer : peers) {
    if (peer.report) ranks = proto::union_of(ranks, (*peer.report).*list);
  }
  return ranks;
}

Ranks Diagnosis::unheard_ranks(RankList list) const {
  if (list != &Report::closed && is_cut_off()) return {};
  Ranks ranks = reported(list);
  for (const ReducerPeer& peer : peers) {
    if (!peer.report || ranks.empty()) continue;
    std::erase_if(ranks,
                  [missing = missing_ranks(*peer.report)](uint16_t rank) { return !missing.contains(rank); });
  }
  return ranks;
}

Ranks Diagnosis::ranks_shown_alive_nowhere(RankList list) const {
  Ranks ranks = unheard_ranks(list);
  for (const ReducerPeer& peer : peers)
    std::erase_if(ranks, [&peer](uint16_t rank) { return peer.report && shows_alive(*peer.report, rank); });
  return ranks;
}

Ranks Diagnosis::ranks_stalled_everywhere() const {
  return commonly_stalled(peers, [](const ReducerPeer& peer) { return peer.report.has_value(); });
}

Ranks Diagnosis::ranks_to_blame_for_stalls() const {
  // Beside a pool, own reducers show only the paths between hosts.
  const auto counts = settings.reducers.empty() ? names_a_stall : [](const ReducerPeer& peer) {
    return !peer.is_own() && names_a_stall(peer);
  };
  return std::ranges::count_if(peers, counts) > 1 ? commonly_stalled(peers, counts)
                                                  : ranks_stalled_everywhere();
}

std::string Diagnosis::describe_silence(const Ranks& ranks) const {
  const Ranks cut_off = ranks_shown_alive_nowhere(&Report::silent);
  Ranks stopped;
  Ranks unreachable;
  for (const uint16_t rank : ranks) (cut_off.contains(rank) ? unreachable : stopped).push_back(rank);
  std::string text = stopped.empty() ? "" : describe_stopped(stopped, settings);
  if (unreachable.empty()) return text;
  return cat(text, text.empty() ? "" : ", and ", settings.labels.format(unreachable),
             ", whose host is down or cut off from the pool", describe_unasked_reducer());
}

std::string Diagnosis::describe_stall(const Ranks& ranks) const {
  return cat("no data gets through between ", settings.labels.format(ranks),
             " and the pool, though heartbeats do; check the MTU of that host and its link");
}

std::string Diagnosis::describe_stall_at(const ReducerPeer& peer) const {
  return cat("it answers heartbeats, but no data gets through",
             peer.stalled.empty() ? "" : " between it and " + settings.labels.format(peer.stalled));
}

std::string Diagnosis::describe_unasked_reducer() const {
  const auto unasked =
      std::ranges::find_if(peers, [](const ReducerPeer& peer) { return peer.is_listed && !peer.report; });
  if (unasked == peers.end()) return {};
  return cat("; rank ", settings.labels.of(settings.rank), " cannot ask reducer ", unasked->name, " (",
             unasked->why_lost(), ")");
}

proto::Failure Diagnosis::explain_refusals() const {
  std::string text;
  size_t count = 0;
  for (const ReducerPeer& peer : peers) {
    if (peer.has_refused && ++count <= kMostNamed)
      text += cat(count == 1 ? "" : "; ", "reducer ", peer.name, " ", peer.why_lost());
  }
  if (count > kMostNamed) text += cat("; and so did the other ", count - kMostNamed);
  return {.status = Status::kRefused, .text = text, .reducer = 0};
}

proto::Failure Diagnosis::explain_late_start(Duration waited) const {
  const Ranks absent = unheard_ranks(&Report::absent);
  // Labels are not numbered within this communicator, so its size would mislead beside them.
  const std::string of_all = settings.labels.labels.empty() ? cat(" of ", settings.world_size) : "";
  const std::string who = cat(settings.labels.format(absent), of_all, " did not join (",
                              settings.labels.format(complement_of(absent, settings.world_size)),
                              " did); check that all ranks have the same ALLSUM_JOB and ALLSUM_SERVERS");
  // A host's own reducer cannot tell a rank that is late from one that cannot reach it.
  const std::string or_unreachable =
      settings.reducers.empty() ? ", or that the hosts can reach one another" : "";
  proto::Failure failure =
      absent.empty() ? explain_lost_pool(settings, peers) : timed_out(who + or_unreachable, absent);
  failure.text =
      cat("job ", quote(settings.job), " did not start within ", format_seconds(waited), ": ", failure.text);
  return failure;
}

proto::Failure Diagnosis::explain_call_timeout(const proto::Call& call) const {
  const auto knows_who_is_behind = [&call](const ReducerPeer& peer) {
    const auto& report = peer.report;
    return report && missing_ranks(*report).empty() &&
           (report->min_calls < call.number || call.number == 0) && !report->behind.empty();
  };
  proto::Failure failure = explain_lost_pool(settings, peers);
  if (const Ranks silent = unheard_ranks(&Report::silent); !silent.empty()) {
    failure = timed_out("still waiting for " + describe_silence(silent), silent);
  } else if (const Ranks stalled = commonly_stalled(peers, names_a_stall); !stalled.empty()) {
    failure = timed_out(describe_stall(stalled), stalled);
  } else if (const auto peer = std::ranges::find_if(peers, knows_who_is_behind); peer != peers.end()) {
    const Ranks& behind = peer->report->behind;
    failure = timed_out(cat("still waiting for ", settings.labels.format(behind), " to make it"), behind);
  }
  failure.text = describe_timeout(call, settings) + failure.text;
  failure.call = call.number;
  return failure;
}

}  // namespace allsum::client
