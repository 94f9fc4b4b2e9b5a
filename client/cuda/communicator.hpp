// One rank's communicator, for one generation of its job. It owns the parts below, and creates and destroys
// them in a safe order.
#pragma once

#include <mutex>
#include <optional>

#include "client/cuda/pipeline.hpp"
#include "client/cuda/roll_call.hpp"
#include "client/cuda/world.hpp"

namespace allsum::cuda {

PeerInfo own_info(const CudaSettings& settings, const Gpu& gpu);

class GpuCommunicator {
 public:
  // It is of no use until create(), or form() and succeed(), have been called.
  explicit GpuCommunicator(CudaSettings settings) : settings_(std::move(settings)), gpu_(settings_.device) {}
  ~GpuCommunicator() { scope_.emplace(gpu_); }

  // Sets up a job's first generation.
  void create();
  // Sets up a later one among the ranks of `world`. A failure that leaves the ranks' exchanges in step is
  // returned, and any other is thrown.
  std::optional<GpuFailure> form(World& world, std::span<const PeerInfo> ranks);
  // Once it has formed on all ranks. `settings` are those that every generation starts from.
  void succeed(World& world, const CudaSettings& settings, Change change);

  void queue(const GpuCall& call, CUstream stream);
  // Fails the calls, and leaves the rail and the world.
  void abort(const GpuFailure& why);
  void exclude_from_rails(int node) { shared_->exclude(node); }
  // Waits for the node's other ranks to call it too. Gives one that leaves.
  std::optional<int> meet_neighbours(bool leaves);

  const CudaSettings& settings() const { return settings_; }
  const Gpu& gpu() const { return gpu_; }
  World& world() { return world_; }
  const Change& change() const { return change_; }
  CallOutcomes& outcomes() const { return *outcomes_; }
  const Topology& topology() const { return *topology_; }
  allsum_comm* rail() const { return rail_ ? rail_->get() : nullptr; }
  allsum_cuda_counters counters() const { return pipeline_->counters(); }

 private:
  void prepare(Bootstrap& bootstrap, std::span<const PeerInfo> ranks);
  std::optional<GpuFailure> connect();
  void join_rail();
  void poll_for_faults(const std::stop_token& stop);

  CudaSettings settings_;
  Gpu gpu_;
  Change change_;
  uint64_t nonce_ = 0;  // in the names of this generation's rails and shared state
  ncclUniqueId nccl_id_{};
  std::mutex queueing_;
  std::optional<Gpu::Scope> scope_;  // set while the parts below are destroyed
  // Each part may use those above it. The pipeline's destructor needs the threads to finish its calls.
  World world_;  // closed in a job on one node, until that regroups
  std::optional<Topology> topology_;
  std::optional<Staging> staging_;
  std::optional<NodeSharedState> shared_;
  std::unique_ptr<CallOutcomes> outcomes_;
  std::optional<Communicator> rail_;
  std::optional<ProxyThread> proxy_;
  std::optional<NodeNccl> node_;
  std::optional<Pipeline> pipeline_;
  std::optional<ScopedThread> fault_poller_;
};

}  // namespace allsum::cuda

struct allsum_cuda_comm : allsum::cuda::GpuCommunicator {
  using GpuCommunicator::GpuCommunicator;
};
