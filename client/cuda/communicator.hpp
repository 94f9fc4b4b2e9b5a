// One rank's communicator. It owns the parts below, and creates and destroys them in a safe order.
#pragma once

#include <mutex>
#include <optional>

#include "client/cuda/periodic_thread.hpp"
#include "client/cuda/pipeline.hpp"

namespace allsum::cuda {

class GpuCommunicator {
 public:
  explicit GpuCommunicator(const CudaSettings& settings);
  GpuCommunicator(const GpuCommunicator&) = delete;
  GpuCommunicator& operator=(const GpuCommunicator&) = delete;
  ~GpuCommunicator() { scope_.emplace(gpu_); }

  void queue(const GpuCall& call, CUstream stream);
  // Returns whether the call finished within `limit`. Throws if it failed.
  bool wait(uint64_t call, Seconds limit);

  CallOutcomes& outcomes() const { return *outcomes_; }
  const Topology& topology() const { return *topology_; }
  allsum_comm* rail() const { return rail_ ? rail_->get() : nullptr; }
  allsum_cuda_counters counters() const;

 private:
  void set_up(const CudaSettings& settings);
  void join_rail(const CudaSettings& settings, uint64_t nonce);

  Gpu gpu_;
  std::mutex queueing_;
  std::optional<Gpu::Scope> scope_;  // set while the parts below are created or destroyed
  // Each part may use those above it. The pipeline's destructor needs the threads to finish its calls.
  std::optional<Topology> topology_;
  std::optional<Staging> staging_;
  std::optional<NodeSharedState> shared_;
  std::unique_ptr<CallOutcomes> outcomes_;
  std::optional<Communicator> rail_;
  std::optional<ProxyThread> proxy_;
  std::optional<NodeNccl> node_;
  std::optional<Pipeline> pipeline_;
  std::optional<PeriodicThread> fault_poller_;
};

}  // namespace allsum::cuda
