// The Adviser as NCCL's tuner tables.
#include "client/nccl/collnet/advice.hpp"
#include "client/nccl/collnet/causes.hpp"
#include "client/nccl/collnet/decline.hpp"
#include "client/nccl/plugin.hpp"
#include "client/nccl/split/notices.hpp"

namespace allsum::nccl {
namespace {

using abi::Result;

struct Tuner {
  Adviser adviser;
  bool protocols_limited = config::variable("NCCL_PROTO").has_value();
};

// NCCL 2.21 gives a split child CollNet by itself.
template <bool kDeniesChildren>
Result init(size_t ranks, size_t nodes, abi::Logger logger, void** context) {
  set_logger(logger);
  return guarded([&] {
    PoolSettings pool;
    // Bad settings count as no pool. CollNet is off already, and an error from here would end the job.
    guarded([&] { pool = read_pool_settings(); });
    const bool may_gain = kDeniesChildren && pool.has_pool && nodes >= kLeastNodes &&
                          pool.tuning.algo != AlgoChoice::kExcludes && is_collnet_enabled() &&
                          !has_this_node_declined(nodes);
    if (const SplitNotices* split = find_split_notices()) split->on_communicator(ranks, nodes, may_gain);
    *context = new Tuner{Adviser(pool, ranks, nodes)};
  });
}

Result init(void** context, uint64_t /*comm_id*/, size_t ranks, size_t nodes, abi::Logger logger,
            void* /*nvlink*/, void* /*constants*/) {
  return init<true>(ranks, nodes, logger, context);
}

// Version 2 can keep NCCL off an algorithm only by naming another.
Result choose(void* context, int function, size_t bytes, int collnet_ok, int nvls_ok, int /*pipelined*/,
              int* algorithm, int* protocol, int* channels) {
  return guarded([&] {
    Tuner& tuner = *static_cast<Tuner*>(context);
    const bool is_allreduce = function == abi::kAllReduce;
    const Calls calls{is_allreduce, bytes, is_allreduce ? tuner.adviser.recall_per_channel(bytes) : 1,
                      collnet_ok != 0, nvls_ok != 0};
    const Route route = tuner.adviser.route(calls);
    if (route != Route::kReducers) *channels = tuner.adviser.channels(calls);
    if (route == Route::kNcclsChoice) return;
    const bool is_short = bytes < kSettings.nccl_min_bytes.default_value();
    *algorithm = route == Route::kReducers ? abi::kCollNetChain : is_short ? abi::kTree : abi::kRing;
    *protocol = *algorithm == abi::kTree && !tuner.protocols_limited ? abi::kLowLatency : abi::kSimple;
  });
}

// NCCL takes the cheapest entry that is not negative.
Result choose(void* context, int function, size_t bytes, int pipelined, float* costs, int algorithms,
              int protocols, int* channels) {
  if (algorithms <= abi::kNvlsTree || protocols <= abi::kSimple) return Result::kSuccess;
  return guarded([&] {
    Adviser& adviser = static_cast<Tuner*>(context)->adviser;
    const auto cost = [&](int algorithm) -> float& { return costs[algorithm * protocols + abi::kSimple]; };
    // Without CollNet, NVLS stays within a node and never uses the reducers.
    const Calls calls{function == abi::kAllReduce, bytes, static_cast<size_t>(pipelined),
                      cost(abi::kCollNetChain) >= 0 || cost(abi::kCollNetDirect) >= 0,
                      cost(abi::kNvls) >= 0 || cost(abi::kNvlsTree) >= 0};
    const Route route = adviser.route(calls);
    if (route != Route::kReducers) *channels = adviser.channels(calls);
    if (route == Route::kNcclsChoice) return;

    // Above any real cost but below NCCL's own bound, so NCCL can still choose it as a last resort.
    constexpr float kLastResort = 3e9F;
    float* cheapest = nullptr;
    for (const int algorithm : {abi::kCollNetChain, abi::kCollNetDirect, abi::kNvls}) {
      if (cost(algorithm) < 0) continue;
      if (route != Route::kReducers || (algorithm == abi::kNvls && adviser.avoids_nvls()))
        cost(algorithm) = kLastResort;
      if (cheapest == nullptr || cost(algorithm) < *cheapest) cheapest = &cost(algorithm);
    }
    if (route == Route::kReducers && cheapest != nullptr) *cheapest = 0;
  });
}

Result choose(void* context, int function, size_t bytes, int pipelined, float* costs, int algorithms,
              int protocols, int /*registered*/, int* channels) {
  return choose(context, function, bytes, pipelined, costs, algorithms, protocols, channels);
}

Result choose_chunk(void* context, int function, size_t bytes, int algorithm, int /*protocol*/, int channels,
                    size_t* chunk_bytes) {
  const bool is_through_reducers = algorithm == abi::kCollNetChain || algorithm == abi::kCollNetDirect;
  if (function == abi::kAllReduce && is_through_reducers && channels > 0) {
    *chunk_bytes = static_cast<const Tuner*>(context)->adviser.chunk_bytes(
        bytes, static_cast<size_t>(channels), *chunk_bytes);
  }
  return Result::kSuccess;
}

}  // namespace

// There is no version 1, for NCCL 2.19 and 2.20: its calls do not say which communicator is asking.
extern "C" {
[[gnu::visibility("default")]] abi::TunerV2 ncclTunerPlugin_v2{kPluginName, init<false>, choose,
                                                               destroy<Tuner>};
[[gnu::visibility("default")]] abi::TunerV3 ncclTunerPlugin_v3{kPluginName, init<true>, choose,
                                                               destroy<Tuner>};
[[gnu::visibility("default")]] abi::TunerV6 ncclTunerPlugin_v6{kPluginName, init, choose, destroy<Tuner>,
                                                               choose_chunk};
}

}  // namespace allsum::nccl
