// What the text and the HTML report say beyond nccl-tests' columns.
#include <algorithm>

#include "client/cli/bench/report.hpp"
#include "common/base/text.hpp"

namespace allsum::cli {

std::string describe_call(const Collective& call) {
  std::string text(proto::name_of(call.kind));
  if (call.kind != proto::Kind::kBarrier) text += cat(" ", type_name(call));
  if (proto::reduces(call.kind)) text += cat(" ", op_name(call));
  return has_root(call.kind) ? cat(text, " root ", call.root) : text;
}

std::string describe_replay(const BenchOptions& options) {
  const StepReplay& replay = *options.replay;
  return cat(replay.name, ": ", format_bytes(replay.count() * proto::size_of(options.dtypes[0])), " in ",
             show_count(replay.buckets.size(), "bucket"), ", with ", show_seconds(replay.compute_seconds()),
             " of compute a step");
}

std::string describe_generator(const BenchReport& report) {
  const LoadGenerator& generator = report.generator;
  const std::string alone = generator.probe ? cat(" One at a time, the reducers took ",
                                                  show_gbps(generator.probe->sum_alone_gbps()), " in all.")
                                            : "";
  switch (generator.limit) {
    case LoadGenerator::Limit::kSharedMachine:
      return "The load generator is the bottleneck: the pool runs on its machine, so no network was "
             "measured.";
    case LoadGenerator::Limit::kCpu:
      return cat("The load generator is the bottleneck: its busiest thread needed a core ",
                 show_percent(generator.cpu_share), " of the time. Give it more cores or machines.", alone);
    case LoadGenerator::Limit::kLink:
      return cat("The load generator is the bottleneck: its link, or its path to the pool, carries ",
                 show_gbps(generator.gbps), ".", alone);
    case LoadGenerator::Limit::kPool:
      return cat("The pool sets the pace of large calls, at ", show_gbps(generator.gbps),
                 ". The generator has room to spare.");
    case LoadGenerator::Limit::kUnknown:
      break;
  }
  if (report.machines > 1)
    return cat("The workers ran on ", report.machines, " machines, and each sent up to ",
               show_gbps(generator.gbps), ".");
  return cat(
      "The generator sent up to ", show_gbps(generator.gbps),
      ". To tell whether its link is the limit, give --link-gbps, or use 1M or more and two reducers.");
}

Table percentile_table(const BenchReport& report) {
  Table table = {{"in place", "size", "iterations", "p50", "p99", "into the pool"}};
  const auto add = [&table](const std::string& name, size_t bytes, const Measurement& figures) {
    const auto add_line = [&](const std::string& label, const Timing& timing, const std::string& rate) {
      table.push_back({label, format_bytes(bytes), cat(timing.iterations), show_seconds(timing.p50_seconds),
                       show_seconds(timing.p99_seconds), rate});
    };
    add_line(name, figures, show_gbps(figures.pool_gbps));
    for (size_t job = 0; figures.jobs.size() > 1 && job < figures.jobs.size(); ++job)
      add_line(cat("- job ", job), figures.jobs[job], "");
  };
  for (const ResultRow& row : report.rows) {
    add(row.step ? "all buckets at once" : describe_call(row.call), row.bytes, row.in_place);
    if (row.step) add("a step, with compute", row.bytes, *row.step);
  }
  return table;
}

double share_of(const ReducerTraffic& reducer, const std::vector<ReducerTraffic>& all) {
  uint64_t sum = 0;
  for (const ReducerTraffic& other : all) sum += other.sent;
  return sum == 0 ? 0 : static_cast<double>(reducer.sent) / static_cast<double>(sum);
}

Table reducer_table(const BenchReport& report) {
  const std::optional<PoolProbe>& probe = report.generator.probe;
  Table table = {{"reducer", "share", "sent to it"}};
  if (probe) table[0].emplace_back("alone");
  for (const ReducerTraffic& reducer : report.reducers) {
    table.push_back(
        {reducer.address, show_percent(share_of(reducer, report.reducers)), format_bytes(reducer.sent)});
    if (!probe) continue;
    const auto alone = std::ranges::find(probe->alone, reducer.address, &PoolProbe::ReducerRate::address);
    table.back().push_back(alone == probe->alone.end() ? "-" : show_gbps(alone->gbps));
  }
  return table;
}

}  // namespace allsum::cli
