#include <fmt/core.h>

#include "client/cli/bench/report.hpp"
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

std::string table_preamble(const BenchOptions& options, const BenchReport& report) {
  std::string text = fmt::format(
      "# allsum {} workers: {} reducers: {} warmup iters: {} iters: {} agg iters: {} validation: {}\n",
      allsum_version(), report.workers, report.reducers.size(), options.warmups, options.iterations,
      options.calls_per_iteration, options.checks);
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
