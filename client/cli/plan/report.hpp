// A plan as text, JSON, HTML and a job file.
#pragma once

#include <array>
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
// What the program must do for the job to take the plan's route. Empty if it needs no change.
std::string describe_backend(const Plan& plan);
// What whoever submits the job file must know.
std::vector<std::string> describe_caveats(const Plan& plan);
Table comparison(const Plan& plan);

inline constexpr std::array<std::string_view, 2> kBackendNames = {"nccl", "allsum"};
inline constexpr std::array<std::string_view, 3> kParallelismNames = {"ddp", "fsdp", "hybrid"};

std::string_view currency_of(const Plan& plan);  // empty if no price names one
std::string_view cost_unit(const Plan& plan);    // the currency, or else "cost"
std::string_view name_of(PoolShape pool);
std::string_view name_of(Bottleneck bottleneck);

std::string to_text(const Plan& plan);
std::string to_json(const Plan& plan);
std::string to_html(const Plan& plan);
std::string to_vertex_job(const Plan& plan);
std::string to_kubernetes(const Plan& plan);
std::string to_slurm_job(const Plan& plan);

// Reads what `allsum bench --json` wrote. Throws std::invalid_argument.
BenchResults read_bench_results(const TextFile& file);

}  // namespace allsum::cli
