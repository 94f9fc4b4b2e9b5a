#include "client/core/diagnosis.hpp"

#include <algorithm>
#include <vector>

#include "proto/text.hpp"

namespace allsum::client {
namespace {

using proto::cat;
using proto::format_ranks;
using proto::Report;
using proto::Status;

bool lacks(const Report& report, uint16_t rank) {
  return report.absent.contains(rank) || report.closed.contains(rank) || report.silent.contains(rank);
}

bool all_lack(std::span<const Link> links, uint16_t rank) {
  return std::ranges::all_of(links,
                             [rank](const Link& link) { return !link.report || lacks(*link.report, rank); });
}

// The ranks on `list` of any report that no reducer can hear.
std::vector<uint16_t> unheard(std::span<const Link> links, proto::Ranks Report::* list) {
  std::vector<uint16_t> ranks;
  for (const Link& link : links) {
    if (link.report) ranks.insert(ranks.end(), ((*link.report).*list).begin(), ((*link.report).*list).end());
  }
  std::ranges::sort(ranks);
  ranks.erase(std::unique(ranks.begin(), ranks.end()), ranks.end());
  std::erase_if(ranks, [links](uint16_t rank) { return !all_lack(links, rank); });
  return ranks;
}

std::string describe_pool(const Settings& settings, std::span<const Link> links) {
  constexpr size_t kMostNamed = 6;
  std::string text = "no reducer could serve all ranks";
  for (size_t index = 0; index < std::min(links.size(), kMostNamed); ++index) {
    const Link& link = links[index];
    std::vector<uint16_t> missing;
    for (uint16_t rank = 0; link.report && rank < settings.world_size; ++rank) {
      if (lacks(*link.report, rank)) missing.push_back(rank);
    }
    text += cat("; ", settings.reducers[index], ": ",
                missing.empty() ? link.trouble : "not reached by " + format_ranks(missing));
  }
  return links.size() > kMostNamed ? cat(text, "; and ", links.size() - kMostNamed, " more") : text;
}

// A rank that seems silent may only be on the other side of a partition.
std::string describe_blind_spot(const Settings& settings, std::span<const Link> links) {
  const auto unasked = std::ranges::find_if(links, [](const Link& link) { return !link.report; });
  if (unasked == links.end()) return {};
  return cat("; rank ", settings.rank, " cannot ask reducer ", settings.reducers[unasked - links.begin()],
             " (", unasked->trouble, ")");
}

}  // namespace

std::optional<Suspicion> suspect_lost_ranks(const Settings& settings, std::span<const Link> links) {
  // A live rank redials at once. After silence it may first have to notice that its reducers are gone.
  if (const auto ranks = unheard(links, &Report::silent); !ranks.empty()) {
    return Suspicion{
        cat("lost ", format_ranks(ranks), ": silent for over ", proto::format_seconds(settings.silence),
            " (frozen, or cut off from the pool)", describe_blind_spot(settings, links)),
        settings.silence * 3 / 5, ranks.size()};
  }
  if (const auto ranks = unheard(links, &Report::closed); !ranks.empty()) {
    return Suspicion{
        cat("lost ", format_ranks(ranks), ": the process has ended or its connections were reset"),
        std::chrono::seconds(1), ranks.size()};
  }
  return std::nullopt;
}

std::vector<uint16_t> absent_ranks(std::span<const Link> links) { return unheard(links, &Report::absent); }

proto::Failure explain_late_start(const Settings& settings, std::span<const Link> links,
                                  proto::Duration waited) {
  const std::string start =
      cat("job ", proto::quote(settings.job), " did not start within ", proto::format_seconds(waited), ": ");
  const std::vector<uint16_t> absent = absent_ranks(links);
  if (absent.empty()) return {Status::kPoolLost, start + describe_pool(settings, links)};
  std::vector<uint16_t> arrived;
  for (uint16_t rank = 0; rank < settings.world_size; ++rank) {
    if (!std::ranges::binary_search(absent, rank)) arrived.push_back(rank);
  }
  return {Status::kTimedOut, cat(start, format_ranks(absent), " of ", settings.world_size, " did not join (",
                                 format_ranks(arrived),
                                 " did); check that all ranks have the same ALLSUM_JOB and ALLSUM_SERVERS")};
}

proto::Failure explain_call_timeout(const Settings& settings, std::span<const Link> links,
                                    const proto::Call& call) {
  const std::string start = cat("call ", call.number, ", ", proto::describe(call), ", made no progress for ",
                                proto::format_seconds(settings.timeout), " (ALLSUM_TIMEOUT): ");
  for (const Link& link : links) {
    const auto& report = link.report;
    const bool hears_all =
        report && report->absent.empty() && report->closed.empty() && report->silent.empty();
    if (hears_all && report->least_calls < call.number && !report->behind.empty()) {
      return {Status::kTimedOut,
              cat(start, "still waiting for ", format_ranks(report->behind), " to make it")};
    }
  }
  return {Status::kPoolLost, start + describe_pool(settings, links)};
}

}  // namespace allsum::client
