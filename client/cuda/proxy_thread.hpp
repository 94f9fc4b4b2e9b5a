// The host's half of the pipeline: a thread that sends slices to the reducers and releases the results.
//
// It never calls CUDA or NCCL, which could deadlock. cudaFree, or a kernel's first launch, may wait for an
// idle GPU while holding a lock that other CUDA calls need, and the GPU may be waiting for this thread.
#pragma once

#include <condition_variable>
#include <deque>
#include <mutex>

#include "client/cuda/call_outcomes.hpp"
#include "client/cuda/scoped_thread.hpp"
#include "client/cuda/slices.hpp"
#include "client/cuda/world.hpp"
#include "common/base/thread_checker.hpp"

namespace allsum::cuda {

class ProxyThread {
 public:
  // `rail` is null on one node. The pipeline's streams must be idle before this is destroyed.
  ProxyThread(const Topology& topology, const Staging& staging, NodeSharedState& shared,
              CallOutcomes& outcomes, allsum_comm* rail, World& world, Seconds timeout);

  // Call this before queueing the call's GPU work, since queueing blocks when CUDA's queue is full.
  void add(const GpuCall& call, std::span<const Slice> slices);
  // Releases slices without waiting for `staged`, which the GPU may never write after a failed CUDA call.
  void release_all_slices() { release_all_ = true; }

 private:
  struct ProxyOp {
    uint64_t call = 0;
    Signature signature;
    Dtype dtype{};
    RailTransfer transfer;
    bool first = false;  // the call's first slice, with which the nodes compare its signature
    PackedSignature packed{};
    allsum_ticket packed_ticket = 0;
    allsum_ticket ticket = 0;
  };

  void serve(const std::stop_token& stop);
  bool take_new_work(const std::stop_token& stop);
  void step();
  void agree();
  void post();
  void collect();
  void release();
  void check_for_stall();
  void fail_once_settled();
  void pass_on_exclusions();
  void exclude_from_rail(int node);
  void let_go_of_rail();
  void drain();
  bool has_finished(const ProxyOp& op, allsum_ticket ticket);
  bool check_rail(const ProxyOp& op, allsum_status status);
  allsum_ticket awaited_ticket() const;

  const Topology& topology_;
  const Staging& staging_;
  NodeSharedState& shared_;
  CallOutcomes& outcomes_;
  allsum_comm* rail_;
  World& world_;
  Seconds timeout_;
  std::atomic<bool> release_all_ = false;

  std::mutex mutex_;
  std::condition_variable_any changed_;
  std::vector<Signature> new_calls_;
  std::vector<ProxyOp> new_ops_;

  // Used by the proxy thread only.
  // Calls: finished <= agreed <= calls. Slices: released <= returned <= posted <= staged.
  ThreadChecker thread_checker_;
  std::deque<Signature> unagreed_;
  std::deque<ProxyOp> ops_;  // from slice `returned_` on
  uint64_t calls_ = 0, begun_ = 0, agreed_ = 0, finished_ = 0;
  uint64_t staged_ = 0, posted_ = 0, returned_ = 0, released_ = 0;
  std::optional<int> absent_;      // a local rank that has yet to make call `agreed_` + 1
  allsum_ticket last_ticket_ = 0;  // on the rail
  uint64_t exclusions_ = 0;
  // Set when the rail has lost another node, in call `doomed_call_`.
  std::optional<GpuFailure> loss_;
  uint64_t doomed_call_ = 0;
  std::optional<PollBackoff> draining_;  // since the failure
  bool has_excluded_lost_nodes_ = false;
  bool has_aborted_ = false;
  PollBackoff backoff_;  // since the last progress
  ScopedThread thread_;
};

}  // namespace allsum::cuda
