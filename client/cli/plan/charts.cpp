#include <algorithm>

#include "client/cli/plan/report.hpp"
#include "client/cli/report/html_report.hpp"
#include "common/base/text.hpp"
#include "proto/limits.hpp"

namespace allsum::cli {
namespace {

using Look = Series::Look;

enum Colour { kDedicated, kRing, kMixed, kMeasured };

// Leaves out dedicated pools that are far too small, whose figures would flatten the other curves.
Chart against_pool_size(const Plan& plan, std::string title, Axis y,
                        const std::function<double(const Estimate&)>& figure) {
  const int chosen = plan.dedicated.pool.dedicated;
  const int full = std::min(plan.full, static_cast<int>(proto::kMaxReducers));
  const int most = std::max(chosen, full) * 3 / 2 + 1;
  const double ceiling = 2 * std::max(figure(plan.ring), figure(plan.dedicated));
  Series dedicated{"dedicated", {}, kDedicated}, mixed{"mixed (colocated at 0)", {}, kMixed};
  for (int size = 0; size <= most; ++size) {
    const auto x = static_cast<double>(size);
    mixed.points.push_back({x, figure(estimate(plan.hardware, plan.workload, {size, true}))});
    const double alone = figure(estimate(plan.hardware, plan.workload, {size}));
    if (size > 0 && alone <= ceiling) dedicated.points.push_back({x, alone});
  }
  const Series ring{
      "ring", {{0, figure(plan.ring)}, {mixed.points.back().x, figure(plan.ring)}}, kRing, Look::kDashes};
  const Chart::Annotation mark = {{static_cast<double>(plan.job_reducers), figure(plan.job)},
                                  cat(plan.reducers ? "yours: " : "recommended: ",
                                      plan.job_reducers == 0 ? "no pool" : cat(plan.job_reducers))};
  return {std::move(title),
          {"dedicated reducers", Axis::Scale::kCount, show_number},
          std::move(y),
          {mixed, dedicated, ring},
          mark};
}

std::vector<Chart> pool_charts(const Plan& plan) {
  const auto speed = [&plan](const Estimate& option) { return plan.ring.step_seconds / option.step_seconds; };
  const auto cost = [&plan](const Estimate& option) {
    return option.cost_per_step ? 1000 * *option.cost_per_step
                                : (plan.hardware.workers + option.pool.dedicated) * option.step_seconds;
  };
  const auto times = [](double value) { return show_number(value) + "x"; };
  const std::string unit = plan.hardware.has_prices() ? cat(cost_unit(plan), " for 1000 steps")
                                                      : "machine-seconds a step (no prices given)";
  return {against_pool_size(plan, "Speed", {"steps a second, over a ring's", Axis::Scale::kFromZero, times},
                            speed),
          against_pool_size(plan, "Cost a step", {unit, Axis::Scale::kFromZero, show_number}, cost)};
}

std::vector<Chart> size_charts(const Plan& plan) {
  Chart bandwidth = bandwidth_chart("size over time");
  Chart latency = latency_chart("time of one all-reduce");
  const auto add = [&](const Series& times) {
    latency.series.push_back(times);
    for (Point& point : bandwidth.series.emplace_back(times).points) point.y = point.x * 8e-9 / point.y;
  };
  const int reducers = plan.dedicated.pool.dedicated;
  const std::string wire = plan.workload.is_narrowed() ? cat(" on ", name_of(plan.workload.wire)) : "";
  Series pool{show_count(reducers, "reducer") + wire, {}, kDedicated}, ring{"ring", {}, kRing};
  Series limit{"a worker's link" + wire, {}, 0, Look::kLimit};
  for (uint64_t size = 1 << 10;
       size <= std::max(uint64_t{1} << 30, 2 * static_cast<uint64_t>(plan.workload.bytes)); size *= 2) {
    const auto bytes = static_cast<double>(size);
    const Workload call = plan.workload.one_allreduce(bytes);
    pool.points.push_back({bytes, estimate(plan.hardware, call, {reducers}).allreduce_seconds});
    ring.points.push_back({bytes, estimate(plan.hardware, call, {}).allreduce_seconds});
    limit.points.push_back({bytes, call.wire_bytes() * 8e-9 / plan.hardware.worker_gbps});
  }
  for (const Series& series : {limit, ring, pool}) add(series);
  if (plan.measured) {
    Series dots{cat("measured: ", show_count(plan.measured->workers, "worker"), ", ",
                    show_count(plan.measured->reducers, "reducer")),
                {},
                kMeasured,
                Look::kDots};
    // A dot stands at the size that sends as many bytes on the plan's wire, whichever wire the run took.
    for (const BenchResults::AllReduceTime& call : plan.measured->calls) {
      const double sent = plan.workload.one_allreduce(call.bytes).wire_bytes();
      dots.points.push_back({call.bytes * call.bytes / sent, call.seconds});
    }
    add(dots);
  }
  return {bandwidth, latency};
}

}  // namespace

std::string to_html(const Plan& plan) {
  HtmlReport page(cat("allsum plan for ", plan.hardware.workers, " workers"));
  for (const std::string& line : describe_input(plan)) page.paragraph(line);
  page.verdict(describe_advice(plan));
  page.table(comparison(plan));
  for (const std::string& line : describe_reasons(plan)) page.paragraph(line);
  page.heading("Against pool size");
  page.charts(pool_charts(plan));
  page.heading("Against message size");
  page.charts(size_charts(plan));
  return page.html();
}

}  // namespace allsum::cli
