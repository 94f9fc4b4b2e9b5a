// allsum bench's results, as nccl-tests' table, as JSON and as HTML.
#pragma once

#include <string>
#include <vector>

#include "client/cli/bench/generator.hpp"
#include "client/cli/bench/measure.hpp"
#include "client/cli/input/names.hpp"
#include "client/cli/report/display.hpp"

namespace allsum::cli {

struct BenchReport {
  int workers = 0;  // in each job
  int jobs = 1;
  int machines = 1;       // that run workers
  int gpus_per_node = 0;  // 0 for host memory
  bool own_pool = false;
  std::vector<ReducerTraffic> reducers;  // summed over the rows
  std::vector<ResultRow> rows;
  uint64_t wrong = 0;
  double average_busbw = 0;
  LoadGenerator generator;
};

inline std::string_view type_name(const Collective& call) {
  return call.kind == proto::Kind::kBarrier ? "none" : kNcclTypeNames[static_cast<size_t>(call.dtype)];
}
inline std::string_view op_name(const Collective& call) {
  return proto::reduces(call.kind) ? proto::name_of(call.op) : "none";
}
inline int shown_root(const Collective& call) { return has_root(call.kind) ? call.root : -1; }

// What the text and the HTML report both say.
std::string describe_call(const Collective& call);
std::string describe_wire(const BenchOptions& options, const BenchReport& report);
std::string describe_replay(const BenchOptions& options);
std::string describe_generator(const BenchReport& report);
Table percentile_table(const BenchReport& report);
Table reducer_table(const BenchReport& report);
double share_of(const ReducerTraffic& reducer, const std::vector<ReducerTraffic>& all);

// The table comes in pieces, so that each row is printed as soon as it is measured.
std::string table_preamble(const BenchOptions& options, const BenchReport& report);
std::string table_last_row(const BenchReport& report);
std::string table_footer(const BenchOptions& options, const BenchReport& report);

std::string to_html(const BenchOptions& options, const BenchReport& report);
std::string to_json(const BenchOptions& options, const BenchReport& report);

}  // namespace allsum::cli
