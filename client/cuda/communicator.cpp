#include "client/cuda/communicator.hpp"

#include <sys/mman.h>

#include <bit>
#include <future>

#include "common/base/random.hpp"
#include "common/host/host_id.hpp"

namespace allsum::cuda {
namespace {

void repeat_until_stopped(const std::stop_token& stop, Seconds interval, const std::function<void()>& body) {
  std::promise<void> stopping;
  const std::future<void> stopped = stopping.get_future();
  const std::stop_callback on_stop(stop, [&] { stopping.set_value(); });
  while (stopped.wait_for(interval) == std::future_status::timeout) body();
}

}  // namespace

PeerInfo own_info(const CudaSettings& settings, const Gpu& gpu) {
  PeerInfo self{.host = host::id_of(settings.host_id),
                .gpu = std::bit_cast<std::array<char, 16>>(gpu.uuid()),
                .slice_bytes = settings.slice_bytes,
                .slots = settings.slots,
                .gives_nccl = settings.users_nccl != nullptr,
                .nonce = random_value<uint64_t>()};
  settings.host_id.copy(self.host_name.data(), self.host_name.size());
  return self;
}

void GpuCommunicator::create() {
  const Gpu::Scope scope(gpu_);
  std::unique_ptr<Bootstrap> local;
  if (settings_.has_pool && settings_.network.world_size > 1) {
    world_.create(settings_);
  } else {
    local = open_local_bootstrap(settings_);
  }
  Bootstrap& bootstrap = local ? *local : world_;
  prepare(bootstrap, bootstrap.exchange(own_info(settings_, gpu_)));
  local.reset();
  if (topology_->nodes() == 1) world_.close();
  if (const auto failure = connect()) throw GpuFailure(*failure);
  settings_ = for_later_generations(settings_, gpu_.ordinal());
}

std::optional<GpuFailure> GpuCommunicator::form(World& world, std::span<const PeerInfo> ranks) {
  const Gpu::Scope scope(gpu_);
  prepare(world, ranks);
  // NCCL would wait for a lost neighbour until its limit, and the other nodes for this one.
  const ScopedThread watcher("allsum-gpu-form", [&](const std::stop_token& stop) {
    repeat_until_stopped(stop, Seconds(0.02), [&] {
      try {
        if (const auto failure = world.failure()) throw GpuFailure(*failure);
      } catch (const std::exception&) {
        outcomes_->fail(current_failure());
      }
    });
  });
  return connect();
}

void GpuCommunicator::succeed(World& world, const CudaSettings& settings, Change change) {
  world_.take_over(world);
  settings_ = settings;
  change_ = std::move(change);
}

// All that needs an exchange. It ends with a barrier.
void GpuCommunicator::prepare(Bootstrap& bootstrap, std::span<const PeerInfo> ranks) {
  const Topology& topology = topology_.emplace(ranks, settings_.network.rank);
  require(settings_.has_pool || topology.nodes() == 1, "the ranks are on ", topology.nodes(),
          " nodes, and ALLSUM_SERVERS is not set (`allsum run` starts a pool)");
  const bool needs_id = topology.local_size() > 1 && !settings_.users_nccl;
  require(!needs_id || topology.nodes() == 1 || !settings_.nccl_id_is_fixed,
          "NCCL_COMM_ID would make the GPUs of every node meet at one address: unset it, or give your NCCL "
          "communicator in the options");
  nonce_ = ranks[0].nonce;

  // Allocate before any NCCL kernel runs: with several GPUs in a process, an allocation could wait for one.
  staging_.emplace(settings_, topology);
  const std::string shared_name = cat("/allsum-", nonce_, "-", topology.node());
  if (topology.local_size() > 1) nccl();
  if (topology.local_rank() == 0) {
    shared_.emplace(topology, shared_name);
    if (needs_id) check(nccl().ncclGetUniqueId(&nccl_id_), "make an id");
  }
  try {
    nccl_id_ = bootstrap.exchange(nccl_id_)[topology.neighbour(0)];
  } catch (const std::exception&) {
    shm_unlink(shared_name.c_str());  // the rank that made it may be the one that died
    throw;
  }
  try {
    if (!shared_) shared_.emplace(topology, shared_name);
  } catch (const GpuFailure&) {
    bootstrap.exchange('!');  // throws if the segment has gone because a rank has, which is no fault of ours
    throw;
  }
  outcomes_ = std::make_unique<CallOutcomes>(topology.rank(), *shared_, staging_->counters().finished);
  const std::vector<char> marks = bootstrap.exchange('.');
  shared_->remove_name();
  if (const auto failed = std::ranges::find(marks, '!'); failed != marks.end()) {
    const auto rank = static_cast<int>(failed - marks.begin());
    throw GpuFailure(ALLSUM_PEER_LOST, "rank ", rank, " cannot share memory with its node").blaming({rank});
  }
}

std::optional<GpuFailure> GpuCommunicator::connect() {
  const Topology& topology = *topology_;
  try {
    if (topology.nodes() > 1) {
      warn_of_one_hardware_queue();
      join_rail();
    }
    proxy_.emplace(topology, *staging_, *shared_, *outcomes_, rail(), world_, settings_.timeout);
    if (topology.local_size() > 1) node_.emplace(gpu_, *outcomes_);
    pipeline_.emplace(topology, *staging_, *outcomes_, *proxy_, node_ ? &*node_ : nullptr, settings_.timeout);
    if (node_) node_->join(settings_, topology, nccl_id_);
    pipeline_->warm_up(settings_.join_timeout);
    outcomes_->throw_if_failed();
    fault_poller_.emplace("allsum-gpu-poll", std::bind_front(&GpuCommunicator::poll_for_faults, this));
    return std::nullopt;
  } catch (const std::exception&) {
    outcomes_->fail(current_failure());
    return current_failure();
  }
}

void GpuCommunicator::join_rail() {
  // The nonce makes the job's name unique. The other parts help whoever reads the reducers' logs.
  const std::string job = cat(settings_.job.substr(0, 200), "/", nonce_, "/gpu-", topology_->local_rank());
  allsum_options options = settings_.network;
  options.job = job.c_str();
  if (!options.launch) options.launch = settings_.job.c_str();
  options.rank = topology_->node();
  options.world_size = topology_->nodes();
  options.rank_labels = topology_->rail().data();
  try {
    rail_.emplace(options);
  } catch (const Error& error) {
    throw GpuFailure(error, "", topology_->rail());
  }
}

// A GPU fault only stops the progress counters. Only a CUDA call, which may block, tells it from slow work.
void GpuCommunicator::poll_for_faults(const std::stop_token& stop) {
  repeat_until_stopped(stop, Seconds(0.1), [this] {
    if (outcomes_->failed() || outcomes_->good() == outcomes_->accepted()) return;
    const Gpu::Scope scope(gpu_);
    pipeline_->report_gpu_fault();
  });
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

// The proxy thread then aborts the rail.
void GpuCommunicator::abort(const GpuFailure& why) {
  outcomes_->fail(why);
  world_.abort(why);
}

std::optional<int> GpuCommunicator::meet_neighbours(bool leaves) {
  shared_->come_to_meeting(leaves);
  for (const PollBackoff backoff; const std::optional<int> absent = shared_->absent_from_meeting();
       backoff.sleep()) {
    outcomes_->throw_if_failed();
    if (backoff.waited() > settings_.timeout) {
      throw GpuFailure(ALLSUM_TIMED_OUT, "rank ", *absent, " did not regroup within ",
                       format_seconds(settings_.timeout))
          .blaming({*absent});
    }
  }
  return shared_->leaver();
}

}  // namespace allsum::cuda
