#include "client/cli/plan/estimate.hpp"

#include <algorithm>
#include <cmath>

#include "client/cli/input/wire.hpp"
#include "common/base/link_model.hpp"

namespace allsum::cli {
namespace {

struct Transfer {
  double seconds;
  Bottleneck bottleneck;
};

double seconds_on_link(double bytes, double gbps) { return bytes * 8 / (gbps * 1e9 * kPayloadShare); }

Transfer with_latency(Transfer transfer, double latency) {
  return {transfer.seconds + latency,
          latency > transfer.seconds ? Bottleneck::kLatency : transfer.bottleneck};
}

Transfer around_ring(const Hardware& hardware, double bytes) {
  const double hops = 2.0 * (hardware.workers - 1);
  return with_latency({seconds_on_link(ring_link_times(hardware.workers) * bytes, hardware.worker_gbps),
                       Bottleneck::kWorkerLinks},
                      hops * hardware.latency);
}

// `pool_gbps` is the sum of the dedicated reducers' link rates.
Transfer through_pool(const Hardware& hardware, double bytes, double pool_gbps, int colocated) {
  const double n = hardware.workers, link = hardware.worker_gbps;
  const double shortfall = n * link - pool_gbps;
  Transfer transfer = {seconds_on_link(bytes, link), Bottleneck::kWorkerLinks};
  if (shortfall > 1e-9 * pool_gbps && colocated == 0) {
    transfer = {seconds_on_link(n * bytes, pool_gbps), Bottleneck::kReducerLinks};
  } else if (shortfall > 1e-9 * pool_gbps) {
    // A worker does not send the share that its own reducer sums, but sends that result to the n - 1 others.
    // With this share, the workers' links and the dedicated reducers' links finish at the same time.
    const double share = shortfall / ((n - 2) * pool_gbps + n * colocated * link);
    transfer.seconds *= 1 + (n - 2) * share;
    if (pool_gbps > 0) transfer.bottleneck = Bottleneck::kAllLinks;
  }
  return with_latency(transfer, 2 * hardware.latency);
}

double step_around(const Workload& workload, double allreduce_seconds) {
  const double compute = workload.compute.value_or(0);
  return compute + std::max(0.0, allreduce_seconds - workload.overlap * compute);
}

}  // namespace

proto::Wire Workload::wire_taken() const { return wire_of_sum(wire, dtype, bytes); }

double Workload::wire_bytes() const {
  if (!is_narrowed()) return bytes;
  const proto::WireFormat format{wire, dtype};
  const double groups = std::ceil(bytes / static_cast<double>(format.group_elements() * size_of(dtype)));
  return groups * static_cast<double>(format.group_bytes());
}

Estimate estimate(const Hardware& hardware, const Workload& workload, PoolShape pool) {
  const double pool_gbps = pool.dedicated * hardware.reducer_gbps;
  const int colocated = pool.colocated ? hardware.workers : 0;
  const Transfer transfer = pool.is_ring()
                                ? around_ring(hardware, workload.bytes)
                                : through_pool(hardware, workload.wire_bytes(), pool_gbps, colocated);
  Estimate result = {pool, transfer.seconds, step_around(workload, transfer.seconds), transfer.bottleneck};
  if (result.step_seconds == workload.compute) result.bottleneck = Bottleneck::kCompute;

  if (pool.dedicated + colocated > 1) {
    const double left =
        pool.dedicated > 1 ? std::max(pool_gbps - hardware.fastest_reducer_gbps, pool_gbps / 100) : 0;
    const Transfer degraded =
        through_pool(hardware, workload.wire_bytes(), left, colocated - (pool.dedicated == 0 ? 1 : 0));
    result.step_seconds_one_lost = step_around(workload, degraded.seconds);
  }
  if (hardware.has_prices()) {
    result.cost_per_hour =
        hardware.workers * *hardware.worker_price + pool.dedicated * *hardware.reducer_price;
    result.cost_per_step = *result.cost_per_hour * result.step_seconds / 3600;
  }
  return result;
}

int full_pool(const Hardware& hardware) {
  const double exact = hardware.workers * hardware.worker_gbps / hardware.reducer_gbps;
  return static_cast<int>(std::min(std::ceil(exact * (1 - 1e-9)), 1e9));
}

double compute_within(double step_seconds, double ring_seconds, double overlap) {
  const bool hidden = ring_seconds <= overlap * step_seconds;
  return hidden ? step_seconds : (step_seconds - ring_seconds) / (1 - overlap);
}

std::optional<double> break_even_compute(const Estimate& ring, const Estimate& pool, double overlap) {
  const double cost_ratio = *pool.cost_per_hour / *ring.cost_per_hour;
  const double margin = ring.allreduce_seconds - cost_ratio * pool.allreduce_seconds;
  if (margin <= 1e-9 * ring.allreduce_seconds) return std::nullopt;
  if (cost_ratio == 1) return INFINITY;
  // The first bound holds once the pool's all-reduce is hidden, and the second while it still shows.
  const double once_hidden = ring.allreduce_seconds / (cost_ratio - 1 + overlap);
  return overlap == 1 ? once_hidden : std::min(once_hidden, margin / ((cost_ratio - 1) * (1 - overlap)));
}

}  // namespace allsum::cli
