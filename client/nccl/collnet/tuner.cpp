// Tells NCCL when an all-reduce should take the reducers.
//
// Ranks that answered differently would hang, and only one rank for each network card ever talks to the pool.
// So the answer depends only on the call, the number of nodes and TunerSettings, never on a measurement. If
// nodes differ in those settings their connect fails, and NCCL then has no CollNet to choose.
#include "client/nccl/plugin.hpp"
#include "common/base/text.hpp"
#include "common/config/environment.hpp"

namespace allsum::nccl {
namespace {

using abi::Result;

enum class Advice { kNone, kReducers, kTooShort, kPoolTooSmall };

struct Tuner {
  Advice advise(int function, size_t bytes) const {
    if (function != abi::kAllReduce || for_long_calls == Advice::kNone) return Advice::kNone;
    return bytes < tuning.least_bytes ? Advice::kTooShort : for_long_calls;
  }

  TunerSettings tuning;
  bool protocols_limited = false;
  Advice for_long_calls = Advice::kNone;  // kNone leaves every call to NCCL
};

Result init(size_t /*ranks*/, size_t nodes, abi::Logger logger, void** context) {
  set_logger(logger);
  return guarded([&] {
    Tuner tuner{.protocols_limited = config::variable("NCCL_PROTO").has_value()};
    // Bad settings count as no pool. CollNet is off already, and an error from here would end the job.
    guarded([&] { tuner.tuning = read_pool_settings().tuning; });
    if (tuner.tuning.reducers != 0 && !config::variable("NCCL_ALGO")) {
      const bool gains =
          tuner.tuning.beats_ring(nodes, tuner.tuning.reducers) || tuner.tuning.leaves_choice_to_vote(nodes);
      tuner.for_long_calls = gains ? Advice::kReducers : Advice::kPoolTooSmall;
      const std::string choice =
          gains ? "all-reduce takes the reducers from " + format_bytes(tuner.tuning.least_bytes)
                : "a ring is at least as fast, so all-reduce stays off the reducers";
      if (nodes > 1)
        log_info(cat("with ", nodes, " nodes and ", tuner.tuning.reducers, " entries in ALLSUM_SERVERS, ",
                     choice));
    }
    *context = new Tuner(tuner);
  });
}

Result init(void** context, uint64_t /*comm_id*/, size_t ranks, size_t nodes, abi::Logger logger,
            void* /*nvlink*/, void* /*constants*/) {
  return init(ranks, nodes, logger, context);
}

// Version 2 can keep NCCL off an algorithm only by naming another.
Result choose(void* context, int function, size_t bytes, int collnet_ok, int /*nvls_ok*/, int /*pipelined*/,
              int* algorithm, int* protocol, int* /*channels*/) {
  const Tuner& tuner = *static_cast<const Tuner*>(context);
  const Advice advice = tuner.advise(function, bytes);
  if (collnet_ok == 0 || advice == Advice::kNone) return Result::kSuccess;
  *algorithm = advice == Advice::kReducers   ? abi::kCollNetChain
               : advice == Advice::kTooShort ? abi::kTree
                                             : abi::kRing;
  *protocol = advice == Advice::kTooShort && !tuner.protocols_limited ? abi::kLowLatency : abi::kSimple;
  return Result::kSuccess;
}

// NCCL takes the cheapest entry that is not negative.
Result choose(void* context, int function, size_t bytes, int /*pipelined*/, float* costs, int algorithms,
              int protocols, int* /*channels*/) {
  const Advice advice = static_cast<const Tuner*>(context)->advise(function, bytes);
  if (advice == Advice::kNone || algorithms <= abi::kNvls || protocols <= abi::kSimple)
    return Result::kSuccess;
  const auto cost = [&](int algorithm) -> float& { return costs[algorithm * protocols + abi::kSimple]; };
  // Without CollNet, NVLS stays within a node and never uses the reducers.
  if (cost(abi::kCollNetChain) < 0 && cost(abi::kCollNetDirect) < 0) return Result::kSuccess;

  // Above any real cost but below NCCL's own bound, so NCCL can still choose it as a last resort.
  constexpr float kLastResort = 3e9F;
  float* cheapest = nullptr;
  for (const int algorithm : {abi::kCollNetChain, abi::kCollNetDirect, abi::kNvls}) {
    if (cost(algorithm) < 0) continue;
    if (advice != Advice::kReducers) cost(algorithm) = kLastResort;
    if (cheapest == nullptr || cost(algorithm) < *cheapest) cheapest = &cost(algorithm);
  }
  if (advice == Advice::kReducers && cheapest != nullptr) *cheapest = 0;
  return Result::kSuccess;
}

Result choose(void* context, int function, size_t bytes, int pipelined, float* costs, int algorithms,
              int protocols, int /*registered*/, int* channels) {
  return choose(context, function, bytes, pipelined, costs, algorithms, protocols, channels);
}

}  // namespace

// There is no version 1, for NCCL 2.19 and 2.20: its calls do not say which communicator is asking.
extern "C" {
[[gnu::visibility("default")]] abi::TunerV2 ncclTunerPlugin_v2{kPluginName, init, choose, destroy<Tuner>};
[[gnu::visibility("default")]] abi::TunerV3 ncclTunerPlugin_v3{kPluginName, init, choose, destroy<Tuner>};
[[gnu::visibility("default")]] abi::TunerV6 ncclTunerPlugin_v6{kPluginName, init, choose, destroy<Tuner>};
}

}  // namespace allsum::nccl
