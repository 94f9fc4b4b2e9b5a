#include <algorithm>
#include <map>

#include "client/cli/bench/report.hpp"
#include "client/cli/report/html_report.hpp"
#include "common/base/text.hpp"

namespace allsum::cli {
namespace {

using Look = Series::Look;

constexpr size_t kMostLines = 6;

// Draws one worker's share of its machine's link. Without --link-gbps, it uses the highest rate seen.
// The charts count the buffer's bytes, so each type on a narrow wire has a limit of its own.
void add_limit(const BenchOptions& options, const BenchReport& report, Chart& bandwidth, Chart& latency) {
  const double gbps =
      options.link_gbps.value_or(report.generator.gbps) * report.machines / (report.workers * report.jobs);
  const std::string name =
      options.link_gbps ? "a worker's part of the link" : "highest rate seen (--link-gbps draws the link's)";
  std::map<std::string, std::map<size_t, double>> wire_shares;  // by the limit's name, then by size
  for (const ResultRow& row : report.rows) {
    const bool is_exact = row.wire == proto::Wire::kExact;
    const std::string limit =
        is_exact ? name : cat(name, ", ", type_name(row.call), " as ", name_of(row.wire));
    if (row.bytes > 0) wire_shares[limit][row.bytes] = row.wire_share;
  }
  for (const auto& [limit, by_size] : wire_shares) {
    const auto least = static_cast<double>(by_size.begin()->first);
    const auto most = static_cast<double>(by_size.rbegin()->first);
    const double margin = least == most ? 2 : 1, buffer_gbps = gbps / by_size.rbegin()->second;
    Series rate{limit, {}, 0, Look::kLimit}, time = rate;
    for (const double bytes : {least / margin, most * margin}) {
      rate.points.push_back({bytes, buffer_gbps});
      time.points.push_back({bytes, bytes * 8e-9 / buffer_gbps});
    }
    bandwidth.series.push_back(rate);
    latency.series.push_back(time);
  }
}

}  // namespace

std::string to_html(const BenchOptions& options, const BenchReport& report) {
  std::vector<std::string> kinds;
  std::map<std::string, std::multimap<size_t, const Measurement*>> rows;
  for (const ResultRow& row : report.rows) {
    const std::string kind = describe_call(row.call);
    if (!rows.contains(kind)) kinds.push_back(kind);
    rows[kind].emplace(row.bytes, &row.in_place);
  }

  Chart bandwidth = bandwidth_chart("size over time, for one worker");
  Chart latency = latency_chart("time of one call");
  for (size_t i = 0; i < std::min(kinds.size(), kMostLines); ++i) {
    Series rate{kinds[i], {}, static_cast<int>(i), Look::kLineAndDots}, median = rate;
    Series tail{"p99", {}, 1, Look::kLineAndDots};
    for (const auto& [size, figures] : rows[kinds[i]]) {
      const auto bytes = static_cast<double>(size);
      rate.points.push_back({bytes, figures->algbw * 8});
      median.points.push_back({bytes, figures->p50_seconds});
      tail.points.push_back({bytes, figures->p99_seconds});
    }
    median.name += ", p50";
    bandwidth.series.push_back(rate);
    if (kinds.size() == 1) latency.series.push_back(tail);
    latency.series.push_back(median);
  }
  add_limit(options, report, bandwidth, latency);

  HtmlReport page(cat("allsum bench: ", report.jobs > 1 ? cat(report.jobs, " jobs of ") : "",
                      show_count(report.workers, "worker"), ", ",
                      show_count(report.reducers.size(), "reducer")));
  page.paragraph(describe_wire(options, report));
  if (options.replay) page.paragraph(describe_replay(options));
  page.paragraph(options.checks == 0 ? "Results were not checked." : cat("Wrong values: ", report.wrong));
  page.verdict(describe_generator(report));
  page.charts({bandwidth, latency});
  if (kinds.size() > kMostLines)
    page.paragraph(cat("The charts show the first ", kMostLines, " of ", kinds.size(), " kinds of call."));
  page.paragraph(
      "For speed and cost against pool size, give this run's JSON to allsum plan --calibrate FILE --html "
      "FILE.");
  page.heading("Times");
  page.table(percentile_table(report));
  page.heading("Reducers");
  page.table(reducer_table(report));
  return page.html();
}

}  // namespace allsum::cli
