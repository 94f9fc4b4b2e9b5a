// A plan as text, JSON, HTML and a job file.
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "client/cli/plan/plan.hpp"
#include "client/cli/report/display.hpp"

namespace allsum::cli {

// What the text and the HTML report both say.
std::vector<std::string> describe_input(const Plan& plan);
std::string describe_advice(const Plan& plan);
std::vector<std::string> describe_reasons(const Plan& plan);
// What is left of the plan under the NCCL plugin. Empty if all is.
std::string describe_nccl_limit(const Plan& plan);
Table comparison(const Plan& plan);

std::string_view name_of(PoolShape pool);
std::string_view name_of(Bottleneck bottleneck);

std::string to_text(const Plan& plan);
std::string to_json(const Plan& plan);
std::string to_html(const Plan& plan);
std::string to_vertex_job(const Plan& plan);
std::string to_kubernetes(const Plan& plan);

// Reads what `allsum bench --json` wrote. Throws std::invalid_argument.
BenchResults read_bench_results(const TextFile& file);

}  // namespace allsum::cli
