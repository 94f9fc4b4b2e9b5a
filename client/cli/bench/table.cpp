#include <cstdio>

#include "client/cli/bench/report.hpp"
#include "common/base/text.hpp"

namespace allsum::cli {
namespace {

void print_heading(proto::Kind kind) {
  std::printf("#\n# %-52s%25s%35s\n", std::string(proto::name_of(kind)).c_str(), "out-of-place", "in-place");
  std::printf("#%11s  %12s  %8s  %6s  %6s", "size", "count", "type", "redop", "root");
  for (int i = 0; i < 2; ++i) std::printf("  %10s  %7s  %7s  %7s", "time", "algbw", "busbw", "#wrong");
  std::printf("\n#%11s  %12s%26s", "(B)", "(elements)", "");
  std::printf("  %10s  %7s  %7s%9s  %10s  %7s  %7s\n", "(us)", "(GB/s)", "(GB/s)", "", "(us)", "(GB/s)",
              "(GB/s)");
}

void print_columns(const std::optional<Measurement>& figures) {
  if (!figures) {
    std::printf("  %10s  %7s  %7s  %7s", "N/A", "N/A", "N/A", "N/A");
    return;
  }
  std::printf("  %10.1f  %7.3f  %7.3f  %7s", figures->mean_seconds * 1e6, figures->algbw, figures->busbw,
              figures->wrong ? cat(*figures->wrong).c_str() : "N/A");
}

}  // namespace

void print_preamble(const BenchOptions& options, const BenchReport& report) {
  std::printf(
      "# allsum %s workers: %d reducers: %zu warmup iters: %d iters: %d agg iters: %d validation: %d\n",
      allsum_version(), report.workers, report.reducers.size(), options.warmups, options.iterations,
      options.calls_per_iteration, options.checks);
  if (report.gpus_per_node > 0) {
    std::printf("# GPU buffers, nodes: %d GPUs in each: %d\n", report.workers / report.gpus_per_node,
                report.gpus_per_node);
  }
  if (report.jobs > 1) std::printf("# %d such jobs at once\n", report.jobs);
  if (options.duration)
    std::printf("# For %s, in place of those iters\n", format_seconds(*options.duration).c_str());
  if (options.replay) std::printf("# Replay of %s\n", printable(describe_replay(options)).c_str());
  if (report.own_pool)
    std::puts("# All of them share this machine, so the figures show its CPU and no network.");
  std::fflush(stdout);
}

void print_last_row(const BenchReport& report) {
  const ResultRow& row = report.rows.back();
  const Collective& call = row.call;
  if (report.rows.size() == 1 || report.rows[report.rows.size() - 2].call.kind != call.kind) {
    print_heading(call.kind);
  }
  std::printf("%12zu  %12zu  %8s  %6s  %6d", row.bytes, call.count, std::string(type_name(call)).c_str(),
              std::string(op_name(call)).c_str(), shown_root(call));
  print_columns(row.out_of_place);
  print_columns(row.in_place);
  std::putchar('\n');
  std::fflush(stdout);
}

void print_footer(const BenchOptions& options, const BenchReport& report) {
  std::printf("#\n%s#\n%s#\n", aligned(percentile_table(report), "# ").c_str(),
              aligned(reducer_table(report), "# ").c_str());
  if (!report.own_pool) std::printf("# %s\n#\n", describe_generator(report).c_str());
  const std::string verdict = cat(report.wrong, report.wrong == 0 ? " OK" : " FAILED");
  std::printf("# Out of bounds values : %s\n", options.checks == 0 ? "not checked" : verdict.c_str());
  std::printf("# Avg bus bandwidth    : %g\n#\n", report.average_busbw);
}

}  // namespace allsum::cli
