#include <nlohmann/json.hpp>

#include "client/cli/bench/report.hpp"

namespace allsum::cli {
namespace {

using Json = nlohmann::ordered_json;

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
              {"wrong", figures.wrong ? Json(*figures.wrong) : Json()},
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
  for (const PoolProbe::ReducerRate& reducer : generator.probe.value_or(PoolProbe()).alone)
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
          {"out_of_place", row.out_of_place ? describe(*row.out_of_place) : Json()},
          {"in_place", describe(row.in_place)},
          {"step", row.step ? describe(*row.step) : Json()}};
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
      {"iters", options.iterations},
      {"warmup_iters", options.warmups},
      {"agg_iters", options.calls_per_iteration},
      {"wrong", options.checks == 0 ? Json() : Json(report.wrong)},
      {"avg_busbw", report.average_busbw},
      {"reducers", describe(report.reducers)},
      {"generator", describe(report.generator)},
      {"replay", options.replay ? describe(*options.replay, proto::size_of(options.dtypes[0])) : Json()},
      {"results", results}};
  return all.dump(2, ' ', false, Json::error_handler_t::replace) + "\n";
}

}  // namespace allsum::cli
