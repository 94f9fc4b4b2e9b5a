// The JSON of allsum bench and allsum plan, which also reads bench's. They share a file since every file that
// uses nlohmann::json takes several seconds to compile.
#include <algorithm>
#include <nlohmann/json.hpp>

#include "client/cli/bench/report.hpp"
#include "client/cli/plan/report.hpp"
#include "common/base/text.hpp"

namespace allsum::cli {
namespace {

using Json = nlohmann::ordered_json;

template <class Value>
Json or_null(const std::optional<Value>& value) {
  return value ? Json(*value) : Json();
}
Json or_null(const std::string& text) { return text.empty() ? Json() : Json(text); }

std::string dump(const Json& all) { return all.dump(2, ' ', false, Json::error_handler_t::replace) + "\n"; }

Json describe(const std::vector<ReducerTraffic>& traffic) {
  Json reducers = Json::array();
  for (const ReducerTraffic& reducer : traffic) {
    reducers.push_back({{"address", reducer.address},
                        {"bytes_sent", reducer.sent},
                        {"bytes_received", reducer.received},
                        {"share", share_of(reducer, traffic)}});
  }
  return reducers;
}

Json describe(const Timing& timing) {
  return {{"mean_seconds", timing.mean_seconds},
          {"p50_seconds", timing.p50_seconds},
          {"p99_seconds", timing.p99_seconds},
          {"iterations", timing.iterations}};
}

Json describe(const Measurement& figures) {
  Json jobs = Json::array();
  for (const Timing& job : figures.jobs) jobs.push_back(describe(job));
  Json all = describe(static_cast<const Timing&>(figures));
  all.update({{"algbw", figures.algbw},
              {"busbw", figures.busbw},
              {"wire_bytes", figures.wire_bytes},
              {"pool_gbps", figures.pool_gbps},
              {"wrong", or_null(figures.wrong)},
              {"reducers", describe(figures.traffic)},
              {"jobs", jobs}});
  return all;
}

Json describe(const StepReplay& replay, size_t element_bytes) {
  Json buckets = Json::array();
  for (const Bucket& bucket : replay.buckets)
    buckets.push_back({{"size", bucket.count * element_bytes}, {"gap_seconds", bucket.gap}});
  return {{"name", replay.name}, {"compute_seconds", replay.compute_seconds()}, {"buckets", buckets}};
}

Json describe(const LoadGenerator& generator) {
  constexpr std::array kLimits = {"unknown", "pool", "link", "cpu", "shared machine"};
  Json alone = Json::array();
  for (const ReducerRate& reducer : generator.alone)
    alone.push_back({{"address", reducer.address}, {"gbps", reducer.gbps}});
  return {{"is_bottleneck", generator.is_bottleneck()},
          {"limit", kLimits.at(static_cast<size_t>(generator.limit))},
          {"cpu_share", generator.cpu_share},
          {"gbps", generator.gbps},
          {"reducers_alone", alone}};
}

Json describe(const ResultRow& row) {
  return {{"collective", proto::name_of(row.call.kind)},
          {"size", row.bytes},
          {"count", row.call.count},
          {"type", type_name(row.call)},
          {"redop", op_name(row.call)},
          {"root", shown_root(row.call)},
          {"wire", name_of(row.wire)},
          {"out_of_place", row.out_of_place ? describe(*row.out_of_place) : Json()},
          {"in_place", describe(row.in_place)},
          {"step", row.step ? describe(*row.step) : Json()}};
}

Json describe(const Plan& plan, const Estimate& option) {
  const bool priced = plan.hardware.has_prices();
  return {{"kind", name_of(option.pool)},
          {"reducers", option.pool.dedicated},
          {"allreduce_seconds", option.allreduce_seconds},
          {"step_seconds", option.step_seconds},
          {"step_seconds_one_lost", or_null(option.step_seconds_one_lost)},
          {"bottleneck", name_of(option.bottleneck)},
          {"is_usable", would_take(plan, option.pool)},
          {"worker_cores", option.worker_cores},
          {"reducer_cores", option.reducer_cores},
          {"cost_per_hour", or_null(option.cost_per_hour)},
          {"cost_per_step", or_null(option.cost_per_step)},
          {"break_even_speedup", priced ? Json(*option.cost_per_hour / *plan.ring.cost_per_hour) : Json()},
          {"break_even_compute_seconds",
           priced ? or_null(break_even_compute(plan.ring, option, plan.workload.overlap)) : Json()}};
}

double positive(const Json& object, const char* key, double most = 1e18) {
  const Json value = object.contains(key) ? object[key] : Json();
  if (value.is_number() && value > 0 && value <= most) return value;
  throw std::runtime_error(cat("\"", key, "\" is missing or is not a number in range"));
}

int count(const Json& object, const char* key) {
  return std::max(1, static_cast<int>(positive(object, key, 1e4)));
}

BenchResults bench_results_in(const Json& report) {
  BenchResults measured{.workers = count(report, "workers"),
                        .jobs = count(report, "jobs"),
                        .machines = count(report, "machines")};
  for (const Json& reducer : report.at("reducers")) measured.reducers += reducer.at("bytes_sent") > 0 ? 1 : 0;
  const Json& generator = report.at("generator");
  measured.pool_is_local = generator.at("limit") == "shared machine";
  measured.generator_was_limit = generator.at("is_bottleneck");
  if (const Json& alone = generator.at("reducers_alone"); !alone.empty()) {
    double sum = 0;
    for (const Json& reducer : alone) sum += positive(reducer, "gbps");
    measured.reducer_alone_gbps = sum / static_cast<double>(alone.size());
  }
  double most_bytes = 0;
  for (const Json& row : report.at("results")) {
    const Json& figures = row.at("in_place");
    if (row.at("collective") != "all-reduce" || figures.at("wire_bytes") == 0 || measured.reducers == 0)
      continue;
    measured.calls.push_back({positive(figures, "wire_bytes"), positive(figures, "p50_seconds")});
    if (measured.calls.back().bytes <= most_bytes) continue;
    most_bytes = measured.calls.back().bytes;
    measured.wire = find_name<proto::Wire>(proto::kWireNames, row.value("wire", ""));
  }
  std::ranges::sort(measured.calls, {}, &BenchResults::AllReduceTime::bytes);
  return measured;
}

}  // namespace

std::string to_json(const BenchOptions& options, const BenchReport& report) {
  Json results = Json::array();
  for (const ResultRow& row : report.rows) results.push_back(describe(row));
  const Json all = {
      {"version", allsum_version()},
      {"workers", report.workers},
      {"jobs", report.jobs},
      {"machines", report.machines},
      {"gpus_per_node", report.gpus_per_node},
      {"own_pool", report.own_pool},
      {"wire", name_of(options.wire)},
      {"iters", options.iterations},
      {"warmup_iters", options.warmups},
      {"agg_iters", options.calls_per_iteration},
      {"wrong", options.checks == 0 ? Json() : Json(report.wrong)},
      {"avg_busbw", report.average_busbw},
      {"reducers", describe(report.reducers)},
      {"generator", describe(report.generator)},
      {"replay", options.replay ? describe(*options.replay, proto::size_of(options.dtypes[0])) : Json()},
      {"results", results}};
  return dump(all);
}

std::string to_json(const Plan& plan) {
  const Hardware& hardware = plan.hardware;
  Json pools;
  for (const Estimate& option : {plan.ring, plan.dedicated, plan.colocated, plan.mixed}) {
    pools[std::string(name_of(option.pool))] = describe(plan, option);
  }
  Json job = describe(plan, plan.job);
  job.update({{"reducers", plan.job_reducers},
              {"backend", kBackendNames.at(static_cast<size_t>(plan.job_backend()))}});
  std::vector<std::string> notes = plan.calibration;
  for (const std::string& reason : describe_reasons(plan)) notes.push_back(reason);
  const Json all = {{"reducers", plan.dedicated.pool.dedicated},
                    {"allreduce_seconds", plan.dedicated.allreduce_seconds},
                    {"ring_seconds", plan.ring.allreduce_seconds},
                    {"use_pool", plan.advises_pool()},
                    {"advice", describe_advice(plan)},
                    {"bottleneck", name_of(plan.dedicated.bottleneck)},
                    {"reducers_for_full_links", plan.full},
                    {"reducers_for_exact_time", plan.size_for_exact_time},
                    {"workers", hardware.workers},
                    {"worker_type", or_null(plan.worker.name)},
                    {"worker_gbps", hardware.worker_gbps},
                    {"worker_price", or_null(hardware.worker_price)},
                    {"reducer_type", or_null(plan.reducer.name)},
                    {"reducer_gbps", hardware.reducer_gbps},
                    {"reducer_price", or_null(hardware.reducer_price)},
                    {"ring_gbps", hardware.ring_gbps},
                    {"worker_spot", plan.worker.is_spot},
                    {"reducer_spot", plan.reducer.is_spot},
                    {"currency", or_null(std::string(currency_of(plan)))},
                    {"parallelism", kParallelismNames.at(static_cast<size_t>(plan.workload.parallelism))},
                    {"weight_bytes", static_cast<uint64_t>(plan.workload.weight_bytes)},
                    {"latency_seconds", hardware.latency},
                    {"bytes", static_cast<uint64_t>(plan.workload.bytes)},
                    {"wire", name_of(plan.workload.wire_taken())},
                    {"wire_bytes", static_cast<uint64_t>(plan.workload.wire_bytes())},
                    {"compute_seconds", or_null(plan.workload.compute)},
                    {"overlap", plan.workload.overlap},
                    {"pools", pools},
                    {"job", job},
                    {"cheapest", plan.cheapest ? describe(plan, *plan.cheapest) : Json()},
                    {"notes", notes}};
  return dump(all);
}

BenchResults read_bench_results(const TextFile& file) {
  try {
    BenchResults measured = bench_results_in(Json::parse(file.text));
    measured.file = file.name;
    return measured;
  } catch (const std::exception& error) {
    std::string_view cause = error.what();
    if (cause.starts_with("[json.")) cause.remove_prefix(cause.find(' ') + 1);
    throw std::invalid_argument(
        cat("--calibrate: ", file.name, " is not what `allsum bench --json` writes: ", cause.substr(0, 200)));
  }
}

}  // namespace allsum::cli
