#include <nlohmann/json.hpp>

#include "client/cli/bench/report.hpp"

namespace allsum::cli {
namespace {

using Json = nlohmann::ordered_json;

Json describe(const std::vector<Traffic>& traffic) {
  Json reducers = Json::array();
  for (const Traffic& reducer : traffic) {
    reducers.push_back(
        {{"address", reducer.address}, {"bytes_sent", reducer.sent}, {"bytes_received", reducer.received}});
  }
  return reducers;
}

Json describe(const Measurement& figures) {
  return {{"time_us", figures.mean_seconds * 1e6},
          {"median_us", figures.median_seconds * 1e6},
          {"algbw", figures.algbw},
          {"busbw", figures.busbw},
          {"wrong", figures.wrong ? Json(*figures.wrong) : Json()},
          {"reducers", describe(figures.traffic)}};
}

Json describe(const Row& row) {
  return {{"collective", proto::name_of(row.call.kind)},
          {"size", row.bytes},
          {"count", row.call.count},
          {"type", type_name(row.call)},
          {"redop", op_name(row.call)},
          {"root", shown_root(row.call)},
          {"out_of_place", row.out_of_place ? describe(*row.out_of_place) : Json()},
          {"in_place", describe(row.in_place)}};
}

}  // namespace

std::string to_json(const BenchOptions& options, const Report& report) {
  Json results = Json::array();
  for (const Row& row : report.rows) results.push_back(describe(row));
  const Json all = {{"version", allsum_version()},
                    {"workers", report.workers},
                    {"gpus_per_node", report.gpus_per_node},
                    {"own_pool", report.own_pool},
                    {"iters", options.iterations},
                    {"warmup_iters", options.warmups},
                    {"agg_iters", options.calls_per_iteration},
                    {"wrong", options.checks == 0 ? Json() : Json(report.wrong)},
                    {"avg_busbw", report.average_busbw},
                    {"reducers", describe(report.reducers)},
                    {"results", results}};
  return all.dump(2, ' ', false, Json::error_handler_t::replace) + "\n";
}

}  // namespace allsum::cli
