#include <fmt/core.h>

#include <algorithm>

#include "client/cli/bench/report.hpp"
#include "client/cli/input/wire.hpp"
#include "common/base/text.hpp"

namespace allsum::cli {
namespace {

// nccl-tests' layout: a line describes the call, and then has figures out of place and in place.
constexpr char kCallCells[] = "{:>11}  {:>12}  {:>8}  {:>6}  {:>6}";
constexpr char kFigureCells[] = "  {:>10}  {:>7}  {:>7}  {:>7}";

std::string heading(proto::Kind kind) {
  const std::string names = fmt::format(kFigureCells, "time", "algbw", "busbw", "#wrong");
  const std::string units = fmt::format(kFigureCells, "(us)", "(GB/s)", "(GB/s)", "");
  return cat(fmt::format("#\n# {:<52}{:>25}{:>35}\n#", proto::name_of(kind), "out-of-place", "in-place"),
             fmt::format(kCallCells, "size", "count", "type", "redop", "root"), names, names, "\n#",
             fmt::format(kCallCells, "(B)", "(elements)", "", "", ""), units,
             units.substr(0, units.rfind(')') + 1), "\n");
}

std::string cells(const std::optional<Measurement>& figures) {
  if (!figures) return fmt::format(kFigureCells, "N/A", "N/A", "N/A", "N/A");
  return fmt::format("  {:10.1f}  {:7.3f}  {:7.3f}  {:>7}", figures->mean_seconds * 1e6, figures->algbw,
                     figures->busbw, figures->wrong ? cat(*figures->wrong) : "N/A");
}

}  // namespace

std::string describe_call(const Collective& call) {
  std::string text(proto::name_of(call.kind));
  if (call.kind != proto::Kind::kBarrier) text += cat(" ", type_name(call));
  if (proto::reduces(call.kind)) text += cat(" ", op_name(call));
  return has_root(call.kind) ? cat(text, " root ", call.root) : text;
}

std::string describe_wire(const BenchOptions& options, const BenchReport& report) {
  std::string text = cat("Wire: ", name_of(options.wire));
  if (options.wire == proto::Wire::kExact) return text;
  if (report.gpus_per_node == report.workers) return text + ", which one node does not use";
  return cat(text, " for sums and averages of ",
             options.wire == proto::Wire::kInt8 ? "float, half and bfloat16" : "float", " from ",
             format_bytes(kLeastBytesOnNarrowWire), " up. algbw and busbw count the buffer's bytes");
}

std::string describe_replay(const BenchOptions& options) {
  const StepReplay& replay = *options.replay;
  return cat(replay.name, ": ", format_bytes(replay.count() * proto::size_of(options.dtypes[0])), " in ",
             show_count(replay.buckets.size(), "bucket"), ", with ", show_seconds(replay.compute_seconds()),
             " of compute a step");
}

std::string describe_generator(const BenchReport& report) {
  const LoadGenerator& generator = report.generator;
  const std::string alone = generator.alone.empty() ? ""
                                                    : cat(" One at a time, the reducers took ",
                                                          show_gbps(generator.sum_alone_gbps), " in all.");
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
    const std::string wire = row.wire == proto::Wire::kExact ? "" : cat(", sent as ", name_of(row.wire));
    add((row.step ? "all buckets at once" : describe_call(row.call)) + wire, row.bytes, row.in_place);
    if (row.step) add("a step, with compute" + wire, row.bytes, *row.step);
  }
  return table;
}

double share_of(const ReducerTraffic& reducer, const std::vector<ReducerTraffic>& all) {
  uint64_t sum = 0;
  for (const ReducerTraffic& other : all) sum += other.sent;
  return sum == 0 ? 0 : static_cast<double>(reducer.sent) / static_cast<double>(sum);
}

Table reducer_table(const BenchReport& report) {
  const std::vector<ReducerRate>& rates = report.generator.alone;
  Table table = {{"reducer", "share", "sent to it"}};
  if (!rates.empty()) table[0].emplace_back("alone");
  for (const ReducerTraffic& reducer : report.reducers) {
    table.push_back(
        {reducer.address, show_percent(share_of(reducer, report.reducers)), format_bytes(reducer.sent)});
    if (rates.empty()) continue;
    const auto alone = std::ranges::find(rates, reducer.address, &ReducerRate::address);
    table.back().push_back(alone == rates.end() ? "-" : show_gbps(alone->gbps));
  }
  return table;
}

std::string table_preamble(const BenchOptions& options, const BenchReport& report) {
  std::string text = fmt::format(
      "# allsum {} workers: {} reducers: {} warmup iters: {} iters: {} agg iters: {} validation: {}\n",
      allsum_version(), report.workers, report.reducers.size(), options.warmups, options.iterations,
      options.calls_per_iteration, options.checks);
  text += cat("# ", describe_wire(options, report), "\n");
  if (const int gpus = report.gpus_per_node; gpus > 0)
    text += cat("# GPU buffers, nodes: ", report.workers / gpus, " GPUs in each: ", gpus, "\n");
  if (report.jobs > 1) text += cat("# ", report.jobs, " such jobs at once\n");
  if (options.duration)
    text += cat("# For ", format_seconds(*options.duration), ", in place of those iters\n");
  if (options.replay) text += cat("# Replay of ", printable(describe_replay(options)), "\n");
  if (report.own_pool)
    text += "# All of them share this machine, so the figures show its CPU and no network.\n";
  return text;
}

std::string table_last_row(const BenchReport& report) {
  const ResultRow& row = report.rows.back();
  const Collective& call = row.call;
  const bool is_new_kind =
      report.rows.size() == 1 || report.rows[report.rows.size() - 2].call.kind != call.kind;
  return cat(is_new_kind ? heading(call.kind) : "", " ",
             fmt::format(kCallCells, row.bytes, call.count, type_name(call), op_name(call), shown_root(call)),
             cells(row.out_of_place), cells(row.in_place), "\n");
}

std::string table_footer(const BenchOptions& options, const BenchReport& report) {
  const std::string verdict = cat(report.wrong, report.wrong == 0 ? " OK" : " FAILED");
  return fmt::format("#\n{}#\n{}#\n{}# Out of bounds values : {}\n# Avg bus bandwidth    : {:g}\n#\n",
                     aligned(percentile_table(report), "# "), aligned(reducer_table(report), "# "),
                     report.own_pool ? "" : cat("# ", describe_generator(report), "\n#\n"),
                     options.checks == 0 ? "not checked" : verdict, report.average_busbw);
}

}  // namespace allsum::cli
