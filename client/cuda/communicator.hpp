// One rank's communicator. It owns the parts below, and creates and destroys them in a safe order.
#pragma once

#include <bit>
#include <future>
#include <mutex>
#include <optional>

#include "client/cuda/bootstrap.hpp"
#include "client/cuda/pipeline.hpp"
#include "common/base/random.hpp"
#include "common/host/host_id.hpp"

namespace allsum::cuda {

class GpuCommunicator {
 public:
  explicit GpuCommunicator(const CudaSettings& settings) : gpu_(settings.device), scope_(gpu_) {
    try {
      set_up(settings);
    } catch (const std::exception&) {
      if (outcomes_) outcomes_->fail(current_failure());
      throw;
    }
    scope_.reset();
  }
  ~GpuCommunicator() { scope_.emplace(gpu_); }

  void queue(const GpuCall& call, CUstream stream) {
    outcomes_->throw_if_failed();
    const std::lock_guard lock(queueing_);
    const Gpu::Scope scope(gpu_);
    try {
      validate(call, topology_->rank(), topology_->world_size());
      pipeline_->queue(call, stream);
    } catch (const std::exception&) {
      if (current_failure().status == ALLSUM_INVALID_ARGUMENT) throw;
      outcomes_->fail(current_failure());
    }
    outcomes_->throw_if_failed();
  }

  CallOutcomes& outcomes() const { return *outcomes_; }
  const Topology& topology() const { return *topology_; }
  allsum_comm* rail() const { return rail_ ? rail_->get() : nullptr; }
  allsum_cuda_counters counters() const { return pipeline_->counters(); }

 private:
  static PeerInfo own_info(const CudaSettings& settings, const Gpu& gpu) {
    PeerInfo self{.host = host::id_of(settings.host_id),
                  .gpu = std::bit_cast<std::array<char, 16>>(gpu.uuid()),
                  .slice_bytes = settings.slice_bytes,
                  .slots = settings.slots,
                  .gives_nccl = settings.users_nccl != nullptr,
                  .nonce = random_value<uint64_t>()};
    settings.host_id.copy(self.host_name.data(), self.host_name.size());
    return self;
  }

  void set_up(const CudaSettings& settings) {
    require(!settings.network.rank_labels, "options.rank_labels is not supported with GPU buffers");
    auto bootstrap = open_bootstrap(settings);
    const std::vector<PeerInfo> ranks = bootstrap->exchange(own_info(settings, gpu_));
    const Topology& topology = topology_.emplace(ranks, settings.network.rank);
    require(settings.has_pool || topology.nodes() == 1, "the ranks are on ", topology.nodes(),
            " nodes, and ALLSUM_SERVERS is not set (`allsum run` starts a pool)");
    const bool nodes_need_ids = topology.nodes() > 1 && topology.local_size() > 1 && !settings.users_nccl;
    require(!nodes_need_ids || !settings.nccl_id_is_fixed,
            "NCCL_COMM_ID would make the GPUs of every node meet at one address: unset it, or give your NCCL "
            "communicator in the options");
    const uint64_t nonce = ranks[0].nonce;

    // Allocate before any NCCL kernel runs: with several GPUs in a process, an allocation could wait for one.
    staging_.emplace(settings, topology);
    const std::string shared_name = cat("/allsum-", nonce, "-", topology.node());
    ncclUniqueId id{};
    if (topology.local_size() > 1) nccl();
    if (topology.local_rank() == 0) {
      shared_.emplace(topology, shared_name);
      if (topology.local_size() > 1 && !settings.users_nccl) check(nccl().ncclGetUniqueId(&id), "make an id");
    }
    id = bootstrap->exchange(id)[topology.neighbour(0)];
    if (!shared_) shared_.emplace(topology, shared_name);
    outcomes_ = std::make_unique<CallOutcomes>(topology.rank(), *shared_, staging_->counters().finished);
    bootstrap->exchange('.');  // a barrier: every rank has opened its node's shared state
    shared_->remove_name();
    bootstrap.reset();

    if (topology.nodes() > 1) {
      warn_of_one_hardware_queue();
      join_rail(settings, nonce);
    }
    proxy_.emplace(topology, *staging_, *shared_, *outcomes_, rail(), settings.timeout);
    if (topology.local_size() > 1) node_.emplace(gpu_, *outcomes_);
    pipeline_.emplace(topology, *staging_, *outcomes_, *proxy_, node_ ? &*node_ : nullptr, settings.timeout);
    if (node_) node_->join(settings, topology, id);
    pipeline_->warm_up(settings.join_timeout);
    outcomes_->throw_if_failed();
    fault_poller_.emplace("allsum-gpu-poll", std::bind_front(&GpuCommunicator::poll_for_faults, this));
  }

  // A GPU fault only stops the progress counters. Only a CUDA call, which may block, tells it from slow work.
  void poll_for_faults(const std::stop_token& stop) {
    std::promise<void> stopping;
    const std::future<void> stopped = stopping.get_future();
    const std::stop_callback on_stop(stop, [&] { stopping.set_value(); });
    while (stopped.wait_for(std::chrono::milliseconds(100)) == std::future_status::timeout) {
      if (outcomes_->failed() || outcomes_->good() == outcomes_->accepted()) continue;
      const Gpu::Scope scope(gpu_);
      pipeline_->report_gpu_fault();
    }
  }

  void join_rail(const CudaSettings& settings, uint64_t nonce) {
    // The nonce makes the job's name unique. The other parts help whoever reads the reducers' logs.
    const std::string job = cat(settings.job.substr(0, 200), "/", nonce, "/gpu-", topology_->local_rank());
    allsum_options options = settings.network;
    options.job = job.c_str();
    options.rank = topology_->node();
    options.world_size = topology_->nodes();
    options.rank_labels = topology_->rail().data();
    try {
      rail_.emplace(options);
    } catch (const Error& error) {
      throw GpuFailure(error, "", topology_->rail());
    }
  }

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
  std::optional<ScopedThread> fault_poller_;
};

}  // namespace allsum::cuda
