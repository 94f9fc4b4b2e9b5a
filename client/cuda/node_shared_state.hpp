// Shared memory in which the ranks of a node see one another's progress and failures. NCCL reports neither:
// its kernels spin until every GPU arrives, and an aborted one may give the other GPUs garbage as a result.
#pragma once

#include <array>
#include <atomic>
#include <optional>
#include <span>
#include <string>

#include "client/cuda/call.hpp"
#include "client/cuda/failure.hpp"
#include "client/cuda/topology.hpp"
#include "common/base/thread_checker.hpp"
#include "common/host/alive_flag.hpp"

namespace allsum::cuda {

class NodeSharedState {
 public:
  // Local rank 0 creates the segment, and the others open it afterwards. A lone rank uses private memory.
  NodeSharedState(const Topology& topology, std::string name);
  NodeSharedState(const NodeSharedState&) = delete;
  NodeSharedState& operator=(const NodeSharedState&) = delete;
  ~NodeSharedState();

  // Unlinks the segment, so that a crash leaves nothing in /dev/shm. All ranks must have opened it.
  void remove_name();

  // One thread must call both. If that thread ends in between, the neighbours take the rank for dead.
  void mark_alive();
  void mark_gone();

  // A rank may announce a call once all have announced the one before.
  void announce(uint64_t call, const Signature& signature);
  // A rank that has not announced the call. Throws a GpuFailure if one has announced something else.
  std::optional<int> absent_from(uint64_t call) const;

  // Slices that have come back from the reducers.
  void set_returned(uint64_t slices) { mine().returned = slices; }
  uint64_t returned_to_all() const;

  void set_finished(uint64_t calls) { mine().finished = calls; }
  uint64_t finished_by_all() const;
  // A rank that died or left without finishing the call.
  std::optional<int> lost_before(uint64_t call);

  // Call this at most once, and before anything that could spoil a neighbour's result.
  void publish(const GpuFailure& failure);
  std::optional<GpuFailure> neighbours_failure() const;

  // Asks every rank of this node to exclude another node from its rail.
  void exclude(int node);
  // The count grows with each such request.
  uint64_t exclusions() const;
  bool is_excluded(int node) const;

  // A meeting is a barrier among the callers' threads, for a job that has no world.
  void come_to_meeting(bool leaves);
  // A rank that has yet to come. Throws a GpuFailure if it never will.
  std::optional<int> absent_from_meeting();
  // Once all have come: a rank that leaves the job there.
  std::optional<int> leaver() const;

  // The flag is set while this rank has exit-on-failure enabled and has not yet seen a failure.
  void set_may_exit(bool may_exit) { mine().may_exit = may_exit; }
  bool neighbour_may_exit();

 private:
  // Starts as zero bytes. Only its own rank writes it, apart from `alive`.
  struct alignas(64) LocalRankState {
    host::AliveFlag alive;
    std::atomic<bool> may_exit;
    std::atomic<uint64_t> announced;
    std::array<Signature, 2> signatures;  // by the call's parity
    std::atomic<uint64_t> returned;
    std::atomic<uint64_t> finished;
    std::atomic<bool> failed;
    client::FailureRecord failure;  // valid once `failed` is set, like the next
    bool spares_node;
    std::atomic<uint64_t> exclusions;
    std::array<std::atomic<bool>, proto::kMaxRanks> excluded;  // by node
    std::atomic<uint64_t> meetings;
    std::atomic<uint64_t> leaves_at;  // a meeting, or 0
  };

  LocalRankState& mine() const { return states_[static_cast<size_t>(topology_.local_rank())]; }
  int rank_of(const LocalRankState& state) const {
    return topology_.neighbour(static_cast<int>(&state - states_.data()));
  }

  const Topology& topology_;
  std::string name_;  // empty once the segment is unlinked, or if the memory is private
  std::span<LocalRankState> states_;
  ThreadChecker proxy_thread_;  // holds `alive`, and writes `signatures`
};

}  // namespace allsum::cuda
