#include "client/cli/plan/estimate.hpp"

#include <algorithm>
#include <cmath>
#include <vector>

#include "client/cli/input/wire.hpp"
#include "common/base/link_model.hpp"
#include "proto/limits.hpp"

namespace allsum::cli {
namespace {

constexpr double kRoundOff = 1e-9;

struct Transfer {
  double seconds = 0;
  Bottleneck bottleneck = Bottleneck::kWorkerLinks;
  double worker_cores = 0, reducer_cores = 0;
};

// Bytes in the busier direction of a worker's link, of its own reducer, and of all dedicated reducers.
struct Load {
  double worker, own, pool;
};

double seconds_at(double bytes, double gbps) { return bytes > 0 ? bytes * 8 / (gbps * 1e9) : 0; }

double gbps_of_cores(int cpus, double per_core) { return cpus > 0 ? cpus * per_core : INFINITY; }

// The gradient bytes that a machine gets through, by its link on this wire or by its cores.
double gradient_gbps(const Workload& workload, double link_gbps, double core_gbps) {
  return std::min(link_gbps * kPayloadShare * workload.bytes / workload.wire_bytes(), core_gbps);
}

double worker_rate(const Hardware& hardware, const Workload& workload) {
  return gradient_gbps(workload, hardware.worker_gbps, gbps_of_cores(hardware.worker_cpus, kWorkerCoreGbps));
}

double reducer_rate(const Hardware& hardware, const Workload& workload) {
  return gradient_gbps(workload, hardware.reducer_gbps,
                       gbps_of_cores(hardware.reducer_cpus, kReducerCoreGbps));
}

// An own reducer gets a quarter of its machine's cores.
double own_reducer_rate(const Hardware& hardware) {
  return gbps_of_cores(hardware.worker_cpus > 0 ? std::max(1, hardware.worker_cpus / 4) : 0,
                       kReducerCoreGbps);
}

// The share of the chunks that each of `colocated` own reducers takes. A worker does not send that share, but
// sends its result to all others. The library picks it so that all links end an all-reduce together.
double own_share(const Hardware& hardware, const Workload& workload, double dedicated, int colocated) {
  const double n = hardware.workers, link = worker_rate(hardware, workload);
  const double pool = dedicated * reducer_rate(hardware, workload), shortfall = n * link - pool;
  if (colocated == 0 || shortfall <= kRoundOff * pool) return 0;
  const double by_cores = 1 / (pool / own_reducer_rate(hardware) + colocated);
  return std::min(shortfall / ((n - 2) * pool + n * colocated * link), by_cores);
}

// The parts of a step that follow one another. Each own reducer takes the share `x`, and the pool `rest`.
std::vector<Load> phases(const Workload& workload, double gradients, double n, double x, double rest) {
  if (!workload.is_fsdp()) return {{(1 + (n - 2) * x) * gradients, n * x * gradients, n * rest * gradients}};
  // In an all-gather a worker sends its part of the weights, and a reducer copies that to the others. In a
  // reduce-scatter it sends all its gradients, and a reducer sends each sum to one worker.
  const double weights = workload.weight_bytes;
  const double gather_up = (1 - x + x * (n - 1) * (n - 1)) / n * weights, gather_down = (n - 1) / n * weights;
  const double scatter_up = (1 - x / n) * gradients, scatter_down = (x * (n - 1) + (1 - x) / n) * gradients;
  // The forward pass gathers. Hosts take turns at that, so each part waits for its root's link alone.
  // The backward pass gathers one layer while it scatters another, and each fills the other's gaps.
  const double forward = (n - 1) * weights;
  const double backward = std::max(n * gradients + weights, gradients + forward);
  return {{(1 + (n - 2) * x) * weights, x * forward, rest * forward},
          {std::max(gather_up + scatter_up, gather_down + scatter_down), x * backward, rest * backward}};
}

Transfer with_latency(Transfer transfer, double latency) {
  if (latency > transfer.seconds) transfer.bottleneck = Bottleneck::kLatency;
  transfer.seconds += latency;
  return transfer;
}

// An all-gather or a reduce-scatter is half of a ring's all-reduce, and loads both directions.
Transfer around_ring(const Hardware& hardware, const Workload& workload) {
  const double bytes = workload.is_fsdp() ? workload.weight_bytes + workload.bytes / 2 : workload.bytes;
  const double hops = (workload.is_fsdp() ? 3 : 2) * (hardware.workers - 1);
  return with_latency(
      {seconds_at(ring_link_times(hardware.workers) * bytes, hardware.ring_gbps * kPayloadShare)},
      hops * hardware.latency);
}

// `dedicated` counts reducers of the mean rate.
Transfer through_pool(const Hardware& hardware, const Workload& workload, double dedicated, int colocated) {
  const double x = own_share(hardware, workload, dedicated, colocated);
  const double rest = dedicated > 0 ? 1 - colocated * x : 0;
  const std::vector<Load> sent = phases(workload, workload.wire_bytes(), hardware.workers, x, rest);
  const std::vector<Load> exact = phases(workload, workload.bytes, hardware.workers, x, rest);
  Transfer total;
  for (size_t i = 0; i < sent.size(); ++i) {
    Transfer slowest;
    const auto bound = [&slowest](double bytes, double gbps, Bottleneck bottleneck) {
      if (const double seconds = seconds_at(bytes, gbps); seconds > slowest.seconds * (1 + kRoundOff))
        slowest = {seconds, bottleneck};
    };
    bound(sent[i].worker, hardware.worker_gbps * kPayloadShare,
          x > 0 && dedicated > 0 ? Bottleneck::kAllLinks : Bottleneck::kWorkerLinks);
    bound(exact[i].worker, gbps_of_cores(hardware.worker_cpus, kWorkerCoreGbps), Bottleneck::kWorkerCores);
    bound(exact[i].own, own_reducer_rate(hardware), Bottleneck::kWorkerCores);
    bound(sent[i].pool, dedicated * hardware.reducer_gbps * kPayloadShare, Bottleneck::kReducerLinks);
    bound(exact[i].pool, dedicated * gbps_of_cores(hardware.reducer_cpus, kReducerCoreGbps),
          Bottleneck::kReducerCores);
    total = {total.seconds + slowest.seconds, slowest.bottleneck,
             std::max(total.worker_cores, seconds_at(exact[i].worker, kWorkerCoreGbps) / slowest.seconds),
             std::max(total.reducer_cores,
                      seconds_at(exact[i].pool, dedicated * kReducerCoreGbps) / slowest.seconds)};
  }
  return with_latency(total, 2 * static_cast<double>(sent.size()) * hardware.latency);
}

int round_up(double count) { return static_cast<int>(std::min(std::ceil(count * (1 - kRoundOff)), 1e9)); }

void add_costs(const Hardware& hardware, int reducers, Estimate& result) {
  if (!hardware.has_prices()) return;
  result.cost_per_hour = hardware.workers * *hardware.worker_price + reducers * *hardware.reducer_price;
  result.cost_per_step = *result.cost_per_hour * result.step_seconds / 3600;
}

}  // namespace

proto::Wire Workload::wire_taken() const { return wire_of_sum(wire, dtype, bytes); }

double Workload::wire_bytes() const {
  if (!is_narrowed()) return bytes;
  const proto::WireFormat format{wire, dtype};
  const double groups = std::ceil(bytes / static_cast<double>(format.group_elements() * size_of(dtype)));
  return groups * static_cast<double>(format.group_bytes());
}

Workload Workload::on(proto::Wire other) const {
  Workload changed = *this;
  changed.wire = other;
  return changed;
}

Estimate estimate(const Hardware& hardware, const Workload& workload, PoolShape pool) {
  const auto step_with = [&workload](const Transfer& transfer) {
    return step_around(workload.compute.value_or(0), transfer.seconds, workload.overlap);
  };
  const int colocated = pool.colocated ? std::min<int>(hardware.workers, proto::kMaxOwnReducers) : 0;
  const Transfer transfer = pool.is_ring() ? around_ring(hardware, workload)
                                           : through_pool(hardware, workload, pool.dedicated, colocated);
  Estimate result = {pool,
                     transfer.seconds,
                     step_with(transfer),
                     transfer.bottleneck,
                     round_up(transfer.worker_cores),
                     round_up(transfer.reducer_cores)};
  if (result.step_seconds == workload.compute) result.bottleneck = Bottleneck::kCompute;

  if (pool.dedicated + colocated > 1) {
    const double lost = hardware.fastest_reducer_gbps / hardware.reducer_gbps;
    const double left = pool.dedicated > 1 ? std::max(pool.dedicated - lost, pool.dedicated / 100.0) : 0;
    result.step_seconds_one_lost =
        step_with(through_pool(hardware, workload, left, colocated - (pool.dedicated == 0 ? 1 : 0)));
  }
  add_costs(hardware, pool.dedicated, result);
  return result;
}

Estimate estimate_ring_beside(const Hardware& hardware, const Workload& workload, int reducers) {
  Estimate result = estimate(hardware, workload, {});
  add_costs(hardware, reducers, result);
  return result;
}

int full_pool(const Hardware& hardware, const Workload& workload) {
  return round_up(hardware.workers * worker_rate(hardware, workload) / reducer_rate(hardware, workload));
}

double step_around(double compute_seconds, double network_seconds, double overlap) {
  return compute_seconds + std::max(0.0, network_seconds - overlap * compute_seconds);
}

double compute_within(double step_seconds, double ring_seconds, double overlap) {
  const bool hidden = ring_seconds <= overlap * step_seconds;
  return hidden ? step_seconds : (step_seconds - ring_seconds) / (1 - overlap);
}

std::optional<double> break_even_compute(const Estimate& ring, const Estimate& pool, double overlap) {
  const double cost_ratio = *pool.cost_per_hour / *ring.cost_per_hour;
  const double margin = ring.allreduce_seconds - cost_ratio * pool.allreduce_seconds;
  if (margin <= kRoundOff * ring.allreduce_seconds) return std::nullopt;
  if (cost_ratio == 1) return INFINITY;
  // The first bound holds once the pool's all-reduce is hidden, and the second while it still shows.
  const double once_hidden = ring.allreduce_seconds / (cost_ratio - 1 + overlap);
  return overlap == 1 ? once_hidden : std::min(once_hidden, margin / ((cost_ratio - 1) * (1 - overlap)));
}

}  // namespace allsum::cli
