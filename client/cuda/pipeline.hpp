// The GPU's half of the pipeline. All of a call's work is queued before the call returns:
//
//   user's stream   ─┐                                                             ┌─
//   main             └ reduce-scatter ┐                               ┌ all-gather ┘
//   to host                           └ copy, raise `staged` ┐        │
//   from host                                                └ wait for `released`, copy
//
// Nothing waits for work that is queued later. So a call completes when streams share a hardware queue, and
// when the program synchronizes the whole GPU. A wait for a counter uses no SM and no callback thread.
#pragma once

#include <allsum/cuda.h>

#include <atomic>
#include <vector>

#include "client/cuda/node_nccl.hpp"
#include "client/cuda/proxy_thread.hpp"

namespace allsum::cuda {

// Callers hold the communicator's lock and a Gpu::Scope.
class Pipeline {
 public:
  // `node` is null for a rank that is alone on its node.
  Pipeline(const Topology& topology, const Staging& staging, CallOutcomes& outcomes, ProxyThread& proxy,
           NodeNccl* node, Seconds timeout);
  ~Pipeline();

  // Runs each collective once, since NCCL blocks to connect the GPUs at the first use of an algorithm.
  void warm_up(Seconds limit);

  // Throws only if nothing was queued. Later errors are recorded in the CallOutcomes.
  void queue(const GpuCall& call, CUstream stream);

  // Any thread may call these two.
  void report_gpu_fault();
  allsum_cuda_counters counters() const;

 private:
  void finish_warm_up(Seconds limit);
  void stage(const Slice& slice, uint64_t number, Dtype dtype);
  void unstage(const Slice& slice, uint64_t number, Dtype dtype);
  void within_node(const GpuCall& call);
  void launch(std::span<const GpuCall> steps);
  void copy(CUdeviceptr to, CUdeviceptr from, size_t bytes, const GpuStream& stream);
  void record(const GpuEvent& event, const GpuStream& stream);
  void wait_for(const GpuEvent& event, CUstream stream);
  void wait_for(const ProgressCounter& counter, uint64_t count, const GpuStream& stream);
  void raise(const ProgressCounter& counter, uint64_t count, const GpuStream& stream);
  void record_error(CUresult result, const char* action);

  const Topology& topology_;
  const Staging& staging_;
  const ProgressCounters& progress_;
  CallOutcomes& outcomes_;
  ProxyThread& proxy_;
  NodeNccl* node_;
  Seconds timeout_;

  GpuStream main_ = make_stream();
  GpuStream to_host_ = make_stream();
  GpuStream from_host_ = make_stream();
  // One event serves every handover between streams, since a wait captures the event's state when queued.
  GpuEvent handover_ = make_event();
  std::vector<GpuEvent> staged_;  // by slot
  uint64_t slices_ = 0;
  std::atomic<uint64_t> bytes_to_host_ = 0, bytes_from_host_ = 0, nccl_calls_ = 0;
};

}  // namespace allsum::cuda
