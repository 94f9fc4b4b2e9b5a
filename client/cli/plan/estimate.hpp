// The time and cost of an all-reduce and a training step with a given pool; see docs/planning.md.
#pragma once

#include <optional>

#include "proto/wire.hpp"

namespace allsum::cli {

// What is left of a link's rate after Ethernet, IP and TCP headers, with Google Cloud's MTU of 8,896.
inline constexpr double kPayloadShare = 0.99;

struct Hardware {
  int workers = 0;
  double worker_gbps = 0;
  double reducer_gbps = 0;             // the mean, since shares follow each reducer's speed
  double fastest_reducer_gbps = 0;     // losing this one costs the most
  double latency = 0;                  // seconds, one way
  std::optional<double> worker_price;  // an hour
  std::optional<double> reducer_price;

  bool has_prices() const { return worker_price && reducer_price; }
};

struct Workload {
  double bytes = 0;
  std::optional<double> compute;  // seconds a step; if unknown, a step is taken to be all network
  double overlap = 0;             // the share of `compute` behind which an all-reduce can hide
  proto::Dtype dtype = proto::Dtype::kFloat32;
  proto::Wire wire = proto::Wire::kExact;  // as ALLSUM_WIRE names it. A ring never takes it

  // Exact if `wire` does not narrow this type or size.
  proto::Wire wire_taken() const;
  bool is_narrowed() const { return wire_taken() != proto::Wire::kExact; }
  // What a worker sends to a pool.
  double wire_bytes() const;
  Workload on(proto::Wire other) const { return {bytes, compute, overlap, dtype, other}; }
  Workload of_size(double other) const { return {other, compute, overlap, dtype, wire}; }
};

struct PoolShape {
  int dedicated = 0;
  bool colocated = false;  // one more on each worker's machine

  bool is_ring() const { return dedicated == 0 && !colocated; }
};

enum class Bottleneck { kWorkerLinks, kReducerLinks, kAllLinks, kLatency, kCompute };

struct Estimate {
  PoolShape pool;
  double allreduce_seconds = 0;
  double step_seconds = 0;
  Bottleneck bottleneck = Bottleneck::kWorkerLinks;
  std::optional<double> step_seconds_one_lost;  // nothing with fewer than two reducers
  std::optional<double> cost_per_hour;
  std::optional<double> cost_per_step;
};

Estimate estimate(const Hardware& hardware, const Workload& workload, PoolShape pool);

// The fewest dedicated reducers that keep the workers' links full.
int full_pool(const Hardware& hardware);

// The compute time that makes a step with a ring take `step_seconds`, which is at least the ring's own time.
double compute_within(double step_seconds, double ring_seconds, double overlap);

// The longest compute time at which a step costs no more than with a ring. Infinite if the pool is free,
// and nothing if it never pays.
std::optional<double> break_even_compute(const Estimate& ring, const Estimate& pool, double overlap);

}  // namespace allsum::cli
