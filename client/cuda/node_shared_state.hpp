// Shared memory in which the ranks of a node see one another's progress and failures. NCCL tells neither: its
// kernels spin until every GPU arrives, and one that is aborted may hand its neighbours garbage as a result.
#pragma once

#include <pthread.h>

#include <array>
#include <atomic>
#include <optional>
#include <span>
#include <string>

#include "client/cuda/call.hpp"
#include "client/cuda/failure.hpp"
#include "client/cuda/topology.hpp"

namespace allsum::cuda {

class NodeSharedState {
 public:
  // Seat 0 makes the board, and the others open it afterwards. Alone on its node, a rank keeps a private one.
  NodeSharedState(const Topology& topology, std::string name);
  NodeSharedState(const NodeSharedState&) = delete;
  NodeSharedState& operator=(const NodeSharedState&) = delete;
  ~NodeSharedState();

  // Once all have opened it.
  void remove_name();

  // One thread calls both. If it ends in between, its process has died.
  void mark_alive();
  void mark_gone();

  // A rank may announce a call once all have announced the one before.
  void announce(uint64_t call, const Signature& signature);
  // A rank that has not announced the call. Throws a Failure if one has announced something else.
  std::optional<int> absent_from(uint64_t call) const;

  void set_returned(uint64_t slices);  // that this rank has back from the network
  uint64_t returned_to_all() const;

  void set_finished(uint64_t calls);
  // A rank that died or left without finishing the call.
  std::optional<int> lost_before(uint64_t call);

  // At most once, and before anything that could spoil a neighbour's result.
  void publish(const Failure& failure);
  std::optional<Failure> neighbours_failure() const;

  // Set while this rank is to end its process on a failure, and has not yet seen one.
  void set_may_exit(bool may_exit);
  bool neighbour_may_exit();

 private:
  // All zero bits at first. Only its own rank writes it, apart from `alive` and `gone`.
  struct alignas(64) LocalRankState {
    pthread_mutex_t alive;
    std::atomic<bool> gone;
    std::atomic<bool> may_exit;
    std::atomic<uint64_t> announced;
    std::array<Signature, 2> signatures;  // by the call's parity
    std::atomic<uint64_t> returned;
    std::atomic<uint64_t> finished;
    std::atomic<allsum_status> status;
    std::array<char, 1024> message;
  };

  static bool is_gone(LocalRankState& state);
  LocalRankState& mine() const { return states_[static_cast<size_t>(topology_.local_rank())]; }
  int rank_of(const LocalRankState& state) const {
    return topology_.neighbour(static_cast<int>(&state - states_.data()));
  }

  const Topology& topology_;
  std::string name_;  // empty unless we have it to remove
  std::span<LocalRankState> states_;
};

}  // namespace allsum::cuda
