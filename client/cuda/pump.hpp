// The host's half of the pipeline: a thread that takes staged slices to the reducers and releases the
// results.
//
// It never calls CUDA or NCCL. cudaFree, or the first launch of a kernel, may wait for the GPU to go idle
// while holding a lock that other CUDA calls need, and the GPU may be waiting for this thread.
#pragma once

#include <condition_variable>
#include <deque>
#include <mutex>
#include <thread>

#include "client/cuda/ledger.hpp"
#include "client/cuda/plan.hpp"

namespace allsum::cuda {

class Pump {
 public:
  // `rail` is null on one node.
  Pump(const Topology& topology, const Staging& staging, Board& board, Ledger& ledger, allsum_comm* rail,
       Seconds timeout);
  Pump(const Pump&) = delete;
  Pump& operator=(const Pump&) = delete;
  // Only when the streams are idle.
  ~Pump();

  // Before the call's work is queued on the GPU, since queueing blocks when CUDA's queue is full.
  void add(const Call& call, std::span<const Slice> slices);
  // After a failure that may have kept some `staged` from being written: releases without waiting for it.
  void release_blindly() { blind_ = true; }

 private:
  struct Errand {
    uint64_t call = 0;
    Signature signature;
    Dtype dtype{};
    Transfer transfer;
    bool first = false;  // of its call
    Claim claim{};
    allsum_ticket claim_ticket = 0;
    allsum_ticket ticket = 0;
  };

  void serve();
  bool take_new_work();
  void step();
  void agree();
  void post();
  void collect();
  void release();
  void check_for_stall();
  void drain();
  bool has_finished(const Errand& errand, allsum_ticket ticket);
  void check_rail(const Errand& errand, allsum_status status);
  allsum_ticket awaited_ticket() const;

  const Topology& topology_;
  const Staging& staging_;
  Board& board_;
  Ledger& ledger_;
  allsum_comm* rail_;
  Seconds timeout_;
  std::atomic<bool> blind_ = false;

  std::mutex mutex_;
  std::condition_variable changed_;
  std::vector<Signature> new_calls_;
  std::vector<Errand> new_errands_;
  bool stopping_ = false;

  // The thread's own. Calls: finished <= agreed <= calls. Slices: released <= returned <= posted <= staged.
  std::deque<Signature> unagreed_;
  std::deque<Errand> errands_;  // from slice `returned_` on
  uint64_t calls_ = 0, begun_ = 0, agreed_ = 0, finished_ = 0;
  uint64_t staged_ = 0, posted_ = 0, returned_ = 0, released_ = 0;
  std::optional<int> absent_;  // from the call after `agreed_`
  bool draining_ = false;
  Patience patience_;  // since the last progress
  std::thread thread_;
};

}  // namespace allsum::cuda
