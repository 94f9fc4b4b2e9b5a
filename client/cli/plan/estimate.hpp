// The time and cost of a training step and its collectives with a given pool; see docs/planning.md.
#pragma once

#include <optional>

#include "proto/wire.hpp"

namespace allsum::cli {

// What is left of a link's rate after Ethernet, IP and TCP headers, with Google Cloud's MTU of 8,896.
inline constexpr double kPayloadShare = 0.99;

// What one core carries in each direction without TLS: the row `cores` of benchmarks/speed/targets.py, with
// 24 reducers. A narrow wire can cost nearly as much CPU as the exact one, so these count the exact bytes.
inline constexpr double kWorkerCoreGbps = 9.2;
inline constexpr double kReducerCoreGbps = 10.4;

struct Hardware {
  int workers = 0;
  double worker_gbps = 0;           // of the one card that allsum uses
  double reducer_gbps = 0;          // the mean, since shares follow each reducer's speed
  double fastest_reducer_gbps = 0;  // losing this one costs the most
  double ring_gbps = 0;             // of all the cards that NCCL's ring uses
  double latency = 0;               // seconds, one way
  int worker_cpus = 0;              // 0 if they are no limit
  int reducer_cpus = 0;
  std::optional<double> worker_price;  // an hour
  std::optional<double> reducer_price;

  bool has_prices() const { return worker_price && reducer_price; }
  bool ring_has_more_cards() const { return ring_gbps > worker_gbps; }
};

// Hybrid sharding keeps its shards within a machine, so between machines it makes DDP's all-reduce.
enum class Parallelism { kDdp, kFsdp, kHybrid };

struct Workload {
  double bytes = 0;               // of the gradients
  std::optional<double> compute;  // seconds a step; if unknown, a step is taken to be all network
  double overlap = 0;             // the share of `compute` behind which the collectives can hide
  proto::Dtype dtype = proto::Dtype::kFloat32;
  proto::Wire wire = proto::Wire::kExact;  // as ALLSUM_WIRE names it. A ring never takes it
  Parallelism parallelism = Parallelism::kDdp;
  double weight_bytes = 0;  // FSDP gathers them twice a step, and never on a narrow wire

  bool is_fsdp() const { return parallelism == Parallelism::kFsdp; }
  // Exact if `wire` does not narrow this type or size.
  proto::Wire wire_taken() const;
  bool is_narrowed() const { return wire_taken() != proto::Wire::kExact; }
  // The gradients as a worker sends them to a pool.
  double wire_bytes() const;
  Workload on(proto::Wire other) const;
  Workload one_allreduce(double size) const { return {.bytes = size, .dtype = dtype, .wire = wire}; }
};

struct PoolShape {
  int dedicated = 0;
  bool colocated = false;  // each worker's machine runs one more, its own reducer

  bool is_ring() const { return dedicated == 0 && !colocated; }
};

enum class Bottleneck {
  kWorkerLinks,
  kReducerLinks,
  kAllLinks,
  kWorkerCores,
  kReducerCores,
  kLatency,
  kCompute
};

struct Estimate {
  PoolShape pool;
  double allreduce_seconds = 0;  // under FSDP, of all of a step's collectives
  double step_seconds = 0;
  Bottleneck bottleneck = Bottleneck::kWorkerLinks;
  int worker_cores = 0;  // that allsum keeps busy on one machine, its own reducer's included
  int reducer_cores = 0;
  std::optional<double> step_seconds_one_lost;  // nothing with fewer than two reducers
  std::optional<double> cost_per_hour;
  std::optional<double> cost_per_step;
};

Estimate estimate(const Hardware& hardware, const Workload& workload, PoolShape pool);
// The same beside `reducers` dedicated ones that are paid for and get nothing.
Estimate estimate_ring_beside(const Hardware& hardware, const Workload& workload, int reducers);

// The fewest dedicated reducers that take all that the workers can send.
int full_pool(const Hardware& hardware, const Workload& workload);

// The compute time that makes a step with a ring take `step_seconds`, which is at least the ring's own time.
double compute_within(double step_seconds, double ring_seconds, double overlap);
double step_around(double compute_seconds, double network_seconds, double overlap);

// The longest compute time at which a step costs no more than with a ring. Infinite if the pool is free,
// and nothing if it never pays.
std::optional<double> break_even_compute(const Estimate& ring, const Estimate& pool, double overlap);

}  // namespace allsum::cli
