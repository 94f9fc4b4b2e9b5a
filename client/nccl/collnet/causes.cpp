#include "client/nccl/collnet/causes.hpp"

#include <atomic>

#include "client/nccl/report.hpp"
#include "common/base/text.hpp"

namespace allsum::nccl {
namespace {

constinit std::atomic<bool> has_ever_listened = false;
// Listens that no new communicator has accounted for yet.
constinit std::atomic<int> recent_listens = 0;

bool take_listen() {
  int listens = recent_listens;
  while (listens > 0 && !recent_listens.compare_exchange_weak(listens, listens - 1)) {
  }
  return listens > 0;
}

std::optional<std::string> local_cause(const PoolSettings& pool, size_t ranks, size_t nodes) {
  if (pool.tuning.algo == AlgoChoice::kExcludes) return kAlgoExcludes;
  if (nodes < kLeastNodes) return kTooFewNodes;
  if (ranks > kMostGpusOnNode * nodes)
    return cat("NCCL has no CollNet for over ", kMostGpusOnNode, " GPUs a node");
  if (!is_collnet_enabled()) return "NCCL_COLLNET_ENABLE is not 1 on this node";
  return std::nullopt;
}

}  // namespace

void warn_of_ring(const std::string& cause) {
  log_warning_once("all nodes do without the reducers, because " + cause);
}

void note_listen() {
  has_ever_listened = true;
  ++recent_listens;
}

bool is_collnet_enabled() { return config::variable("NCCL_COLLNET_ENABLE") == "1" || has_ever_listened; }

bool check_communicator(const PoolSettings& pool, size_t ranks, size_t nodes) {
  const bool has_listened = take_listen();
  if (!pool.has_pool || nodes == 1 || pool.tuning.algo == AlgoChoice::kForces) return false;
  // A larger job may well have pairs of nodes, as between the stages of a pipeline.
  if (nodes < kLeastNodes && config::variable("WORLD_SIZE").value_or(cat(ranks)) != cat(ranks)) return false;
  if (const auto cause = local_cause(pool, ranks, nodes)) {
    guarded([&] {
      if (ranks == nodes || config::local_rank() == 0) warn_of_ring(*cause);
    });
    return false;
  }
  // NCCL asks one rank of each node, usually the same one.
  return !has_listened && (ranks == nodes || has_ever_listened);
}

void warn_of_missing_group() {
  warn_of_ring(
      "NCCL gave a communicator no CollNet: another node lacks NCCL_COLLNET_ENABLE=1, or it was split from "
      "another without libnccl-split-allsum.so");
}

}  // namespace allsum::nccl
