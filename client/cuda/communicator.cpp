#include "client/cuda/communicator.hpp"

#include <bit>

#include "client/cuda/bootstrap.hpp"
#include "common/base/random.hpp"
#include "proto/checksum.hpp"

namespace allsum::cuda {
namespace {

PeerInfo own_info(const CudaSettings& settings, const Gpu& gpu) {
  PeerInfo self{.host = proto::digest(settings.host_id),
                .gpu = std::bit_cast<std::array<char, 16>>(gpu.uuid()),
                .slice_bytes = settings.slice_bytes,
                .slots = settings.slots,
                .gives_nccl = settings.users_nccl != nullptr,
                .nonce = random_value<uint64_t>()};
  settings.host_id.copy(self.host_name.data(), self.host_name.size());
  return self;
}

}  // namespace

GpuCommunicator::GpuCommunicator(const CudaSettings& settings) : gpu_(settings.device), scope_(gpu_) {
  try {
    set_up(settings);
  } catch (const std::exception&) {
    if (outcomes_) outcomes_->fail(current_failure());
    throw;
  }
  scope_.reset();
}

void GpuCommunicator::set_up(const CudaSettings& settings) {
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

  if (topology.nodes() > 1) join_rail(settings, nonce);
  proxy_.emplace(topology, *staging_, *shared_, *outcomes_, rail(), settings.timeout);
  if (topology.local_size() > 1) node_.emplace(gpu_, *outcomes_);
  pipeline_.emplace(topology, *staging_, *outcomes_, *proxy_, node_ ? &*node_ : nullptr, settings.timeout);
  if (node_) node_->join(settings, topology, id);
  pipeline_->warm_up(settings.join_timeout);
  outcomes_->throw_if_failed();

  // A GPU fault only stops the progress counters. It takes a CUDA call to tell that from slow work.
  fault_poller_.emplace([this] {
    if (outcomes_->failed() || outcomes_->good() == outcomes_->accepted()) return;
    const Gpu::Scope scope(gpu_);
    pipeline_->report_gpu_fault();
  });
}

void GpuCommunicator::join_rail(const CudaSettings& settings, uint64_t nonce) {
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

void GpuCommunicator::queue(const GpuCall& call, CUstream stream) {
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

bool GpuCommunicator::wait(uint64_t call, Seconds limit) {
  require(call > 0 && call <= outcomes_->accepted(), "there is no call ", call, " on this communicator");
  for (const PollBackoff backoff; !outcomes_->test(call); backoff.sleep()) {
    if (backoff.waited() >= limit) return false;
  }
  return true;
}

allsum_cuda_counters GpuCommunicator::counters() const {
  allsum_cuda_counters counters{.size = sizeof(allsum_cuda_counters),
                                .calls = outcomes_->good(),
                                .pinned_bytes = staging_->pinned_bytes(),
                                .nodes = topology_->nodes(),
                                .gpus_per_node = topology_->local_size()};
  pipeline_->count(counters);
  return counters;
}

}  // namespace allsum::cuda
