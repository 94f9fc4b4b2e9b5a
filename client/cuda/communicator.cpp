#include "client/cuda/communicator.hpp"

#include <bit>
#include <random>

#include "client/cuda/meeting.hpp"
#include "proto/checksum.hpp"

namespace allsum::cuda {
namespace {

Introduction introduce(const Settings& settings, const Gpu& gpu) {
  std::random_device random;
  Introduction self{.host = proto::digest(settings.host_id),
                    .gpu = std::bit_cast<std::array<char, 16>>(gpu.uuid()),
                    .slice_bytes = settings.slice_bytes,
                    .slots = settings.slots,
                    .gives_nccl = settings.users_nccl != nullptr,
                    .nonce = uint64_t{random()} << 32 | random()};
  settings.host_id.copy(self.host_name.data(), self.host_name.size());
  return self;
}

}  // namespace

Communicator::Communicator(const Settings& settings) : gpu_(settings.device) {
  const Gpu::Scope scope(gpu_);
  try {
    set_up(settings);
  } catch (const std::exception&) {
    if (ledger_) ledger_->fail(current_failure());
    take_apart();
    throw;
  }
}

void Communicator::set_up(const Settings& settings) {
  auto meeting = open_meeting(settings);
  const std::vector<Introduction> ranks = meeting->exchange(introduce(settings, gpu_));
  const Topology& topology = topology_.emplace(ranks, settings.network.rank);
  require(settings.has_pool || topology.nodes() == 1, "the ranks are on ", topology.nodes(),
          " nodes, and ALLSUM_SERVERS is not set (`allsum run` starts a pool)");
  const bool nodes_need_ids = topology.nodes() > 1 && topology.seats() > 1 && !settings.users_nccl;
  require(!nodes_need_ids || !settings.nccl_id_is_fixed,
          "NCCL_COMM_ID would make the GPUs of every node meet at one address: unset it, or give your NCCL "
          "communicator in the options");
  const uint64_t nonce = ranks[0].nonce;

  // Before any rank's NCCL kernel runs: with several GPUs in a process, an allocation could wait for it.
  staging_.emplace(settings, topology);
  const std::string board_name = cat("/allsum-", nonce, "-", topology.node());
  ncclUniqueId id{};
  if (topology.seats() > 1) nccl();
  if (topology.seat() == 0) {
    board_.emplace(topology, board_name);
    if (topology.seats() > 1 && !settings.users_nccl) check(nccl().ncclGetUniqueId(&id), "make an id");
  }
  id = meeting->exchange(id)[topology.neighbour(0)];
  if (!board_) board_.emplace(topology, board_name);
  ledger_ = std::make_unique<Ledger>(topology.rank(), *board_, staging_->counters().finished);
  meeting->exchange('.');  // all have opened their boards
  board_->remove_name();
  meeting.reset();

  if (topology.nodes() > 1) join_rail(settings, nonce);
  pump_.emplace(topology, *staging_, *board_, *ledger_, rail_.get(), settings.timeout);
  if (topology.seats() > 1) node_.emplace(gpu_, *ledger_);
  pipeline_.emplace(topology, *staging_, *ledger_, *pump_, node_ ? &*node_ : nullptr, settings.timeout);
  if (node_) node_->join(settings, topology, id);
  pipeline_->warm_up(settings.join_timeout);
  ledger_->throw_if_failed();

  // A fault on the GPU stops its counters, and only a CUDA call can tell that from slow work.
  watchdog_.emplace([this] {
    if (ledger_->failed() || ledger_->good() == ledger_->accepted()) return;
    const Gpu::Scope scope(gpu_);
    pipeline_->report_gpu_fault();
  });
}

void Communicator::join_rail(const Settings& settings, uint64_t nonce) {
  // The nonce makes the name unique. The rest is for whoever reads the reducers' logs.
  const std::string job = cat(settings.job.substr(0, 200), "/", nonce, "/gpu-", topology_->seat());
  allsum_options options = settings.network;
  options.job = job.c_str();
  options.rank = topology_->node();
  options.world_size = topology_->nodes();
  try {
    rail_ = join_network(options);
  } catch (const Failure& failure) {
    throw Failure(failure.status(), topology_->with_world_ranks(failure.what()));
  }
}

Communicator::~Communicator() {
  const Gpu::Scope scope(gpu_);
  take_apart();
}

void Communicator::take_apart() {
  watchdog_.reset();
  pipeline_.reset();  // the streams drain, for which they may need the next two
  node_.reset();
  pump_.reset();
  rail_.reset();
  ledger_.reset();
  board_.reset();
  staging_.reset();
}

void Communicator::queue(const Call& call, CUstream stream) {
  ledger_->throw_if_failed();
  const std::lock_guard lock(queueing_);
  const Gpu::Scope scope(gpu_);
  try {
    validate(call, topology_->rank(), topology_->world_size());
    pipeline_->queue(call, stream);
  } catch (const std::exception&) {
    if (current_failure().status() == ALLSUM_INVALID_ARGUMENT) throw;
    ledger_->fail(current_failure());
  }
  ledger_->throw_if_failed();
}

bool Communicator::wait(uint64_t call, Seconds limit) {
  require(call > 0 && call <= ledger_->accepted(), "there is no call ", call, " on this communicator");
  for (const Patience patience; !ledger_->test(call); patience.nap()) {
    if (patience.waited() >= limit) return false;
  }
  return true;
}

allsum_cuda_counters Communicator::counters() const {
  allsum_cuda_counters counters{.size = sizeof(allsum_cuda_counters),
                                .calls = ledger_->good(),
                                .pinned_bytes = staging_->pinned_bytes(),
                                .nodes = topology_->nodes(),
                                .gpus_per_node = topology_->seats()};
  pipeline_->count(counters);
  return counters;
}

}  // namespace allsum::cuda
