// allsum bench's results, as nccl-tests' table, as JSON and as a page.
#pragma once

#include <string>
#include <vector>

#include "client/cli/bench/generator.hpp"
#include "client/cli/bench/measure.hpp"
#include "client/cli/input/names.hpp"
#include "client/cli/page/page.hpp"

namespace allsum::cli {

struct Report {
  int workers = 0;  // in each job
  int jobs = 1;
  int machines = 1;       // that run workers
  int gpus_per_node = 0;  // 0 for host memory
  bool own_pool = false;
  std::vector<Traffic> reducers;  // summed over the rows
  std::vector<Row> rows;
  uint64_t wrong = 0;
  double average_busbw = 0;
  Generator generator;
};

inline std::string_view type_name(const Call& call) {
  return call.kind == proto::Kind::kBarrier ? "none" : kNcclTypeNames[static_cast<size_t>(call.dtype)];
}
inline std::string_view op_name(const Call& call) {
  return proto::reduces(call.kind) ? proto::name_of(call.op) : "none";
}
inline int shown_root(const Call& call) { return has_root(call.kind) ? call.root : -1; }

// What the text and the page both say.
std::string describe_call(const Call& call);
std::string describe_replay(const BenchOptions& options);
std::string describe_generator(const Report& report);
Table percentile_table(const Report& report);
Table reducer_table(const Report& report);
double share_of(const Traffic& reducer, const std::vector<Traffic>& all);

// The table goes to standard output piece by piece, as the rows come.
void print_preamble(const BenchOptions& options, const Report& report);
void print_last_row(const Report& report);
void print_footer(const BenchOptions& options, const Report& report);

std::string to_html(const BenchOptions& options, const Report& report);
std::string to_json(const BenchOptions& options, const Report& report);

}  // namespace allsum::cli
