// Which way each of a communicator's calls should go, and with how many channels.
//
// Ranks that answered differently would hang, and only one rank of each node ever talks to the pool. So the
// answers depend only on the calls so far, on what NCCL offers and on settings that all nodes share, never on
// a measurement. That decides only whether CollNet connects, which NCCL tells all ranks.
#pragma once

#include <map>

#include "client/nccl/collnet/pool_settings.hpp"

namespace allsum::nccl {

enum class Route { kNcclsChoice, kReducers, kNotReducers };

// What NCCL says of the calls that it is about to run with one algorithm.
struct Calls {
  bool are_allreduces;
  size_t bytes;        // in all
  size_t per_channel;  // the calls of their ncclGroupStart, divided by the channels and rounded up
  bool has_collnet;
  bool has_nvls;
};

class Adviser {
 public:
  Adviser(const PoolSettings& pool, size_t ranks, size_t nodes);

  Route route(const Calls& calls);
  // For calls that do not take the reducers; 0 leaves it to NCCL.
  int channels(const Calls& calls) const;
  // For calls that take the reducers. On links as slow as TCP's, NVLS cuts even the longest into slices that
  // look like a short call's, and would stay exact (see narrowing.hpp).
  bool avoids_nvls() const { return tuning_.wire != proto::Wire::kExact; }
  // For one all-reduce through CollNetChain, where NCCL would take `plain`.
  size_t chunk_bytes(size_t bytes, size_t channels, size_t plain) const;

  // NCCL 2.21 does not say how many calls it has. It asks about their total, which decides, and then about
  // each. So this remembers them by their total for the next time, and gives what `per_channel` was then.
  size_t recall_per_channel(size_t bytes);

 private:
  bool is_each_long(const Calls& calls) const;

  bool is_active_;
  TunerSettings tuning_;
  size_t gpus_on_node_;
  size_t most_channels_;
  bool misses_group_;
  bool has_seen_collnet_ = false;

  struct Total {
    size_t bytes = 0;
    size_t unseen_bytes = 0;
    size_t calls = 0;
    size_t per_channel = 1;
  } total_;
  std::map<size_t, size_t> calls_by_total_;
};

}  // namespace allsum::nccl
