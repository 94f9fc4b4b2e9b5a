// The world changes first, rank by rank. Then its ranks go through these steps, and shrink it and start again
// whenever one does not work out:
//
//   roll call   those that make no whole node leave
//   forming     the others set up new shared state, rails and NCCL communicators
//   voting      they learn whether that has worked on all
//
// An exchange that finishes on one survivor finishes on all, so they all move or none does.
#include "client/cuda/generations.hpp"

#include <algorithm>
#include <limits>

#include "common/base/random.hpp"
#include "common/config/settings.hpp"

namespace allsum::cuda {
namespace {

// Attempts that fail with no rank lost and no joiner to blame.
constexpr int kMostBarrenFormings = 3;

enum class Wish { kStay, kShrink, kLeave };

void require_own_nccl_ids(const CudaSettings& settings, int local_size) {
  require(!settings.nccl_id_is_fixed || local_size == 1,
          "NCCL_COMM_ID would make the GPUs of every node meet at one address: unset it in a job whose nodes "
          "go and come");
}

// One rank's way through the steps above.
class Succession {
 public:
  // `last` is null for a joiner.
  Succession(World& world, const CudaSettings& settings, const Candidate& self, GpuCommunicator* last)
      : world_(world), settings_(settings), self_(self), last_(last) {}

  // Null if the last generation can go on, since the only change was a joiner that has not been taken in.
  CommPointer run() {
    while (true) {
      try {
        if (std::optional<CommPointer> next = attempt()) return std::move(*next);
      } catch (const GpuFailure& failure) {
        if (has_left_ || failure.status != ALLSUM_PEER_LOST) throw;
      }
      world_.shrink();
    }
  }

 private:
  std::optional<CommPointer> attempt() {
    self_.peer.nonce = random_value<uint64_t>();
    const std::vector<Candidate> all = world_.exchange(self_);
    if (const auto objection = objection_to(all, world_.rank())) drop_out(*objection);
    for (int rank = 0; rank < std::ssize(all); ++rank) {
      if (objection_to(all, rank)) return std::nullopt;
    }
    Change change = change_of(all, world_.rank());
    if (change.joined == 0 && change.gone.empty() && std::ranges::none_of(all, &Candidate::has_ended))
      return CommPointer();

    auto next = std::make_unique<allsum_cuda_comm>(settings_for(all));
    std::vector<PeerInfo> peers(all.size());
    std::ranges::transform(all, peers.begin(), &Candidate::peer);
    const std::optional<GpuFailure> failure = next->form(world_, peers);
    if (failure && is_local(*failure)) throw GpuFailure(*failure);
    if (vote_on(*next, !failure)) {
      next->succeed(world_, settings_, std::move(change));
      return next;
    }
    on_barren_forming(failure, change);
    return std::nullopt;
  }

  // A generation that is turned down is aborted, since closing it could wait for a rank that has gone.
  bool vote_on(GpuCommunicator& next, bool has_formed) {
    const GpuFailure abandoned(ALLSUM_ABORTED, "the generation did not start");
    try {
      if (std::ranges::count(world_.exchange<uint8_t>(has_formed), 0) == 0) return true;
    } catch (const std::exception&) {
      next.abort(abandoned);
      throw;
    }
    next.abort(abandoned);
    return false;
  }

  static bool is_local(const GpuFailure& failure) {
    return failure.status == ALLSUM_SYSTEM_ERROR || failure.status == ALLSUM_INVALID_ARGUMENT;
  }

  CudaSettings settings_for(std::span<const Candidate> all) const {
    CudaSettings settings = settings_;
    settings.network.rank = world_.rank();
    settings.network.world_size = world_.world_size();
    // All ranks dial their rails at once, so only one that has gone makes them wait this long.
    settings.network.join_timeout_seconds = std::max(settings.silence, Seconds(2)).count();
    // A node whose NCCL hangs must give up well before the members stop waiting for its vote.
    settings.join_timeout = std::chrono::milliseconds(all.front().join_timeout_ms) / 2.0;
    return settings;
  }

  // A joiner may be the cause, and must not cost the members their job.
  void on_barren_forming(const std::optional<GpuFailure>& own, const Change& change) {
    if (change.joined > 0 ? self_.is_member() : ++barren_formings_ < kMostBarrenFormings) return;
    drop_out(GpuFailure(own && own->status != ALLSUM_PEER_LOST ? own->status : ALLSUM_TIMED_OUT,
                        "generation ", change.generation, " did not start",
                        own ? cat(": ", own->what()) : " on another rank"));
  }

  [[noreturn]] void drop_out(const GpuFailure& why) {
    has_left_ = true;
    // Published, the failure would make a neighbour abort the world while it is leaving it too.
    if (last_) last_->outcomes().end(why);
    try {
      world_.leave();
    } catch (const GpuFailure&) {  // NOLINT(bugprone-empty-catch): it is out either way, and `why` says more
    }
    throw GpuFailure(why);
  }

  World& world_;
  const CudaSettings& settings_;
  Candidate self_;
  GpuCommunicator* last_;
  int barren_formings_ = 0;
  bool has_left_ = false;
};

int64_t first_blamed(CallOutcomes& calls) {
  for (size_t rank = 0; calls.failed() && rank < calls.failure().ranks.size(); ++rank) {
    if (calls.failure().ranks[rank]) return static_cast<int64_t>(rank);
  }
  return -1;
}

Candidate candidate_of(const GpuCommunicator& comm, bool has_ended) {
  const Topology& topology = comm.topology();
  return {.peer = own_info(comm.settings(), comm.gpu()),
          .generation = comm.change().generation,
          .rank = topology.rank(),
          .world_size = topology.world_size(),
          .local_size = topology.local_size(),
          .good_calls = comm.outcomes().good(),
          .blamed = first_blamed(comm.outcomes()),
          .has_ended = has_ended,
          .join_timeout_ms = static_cast<uint64_t>(comm.settings().join_timeout.count() * 1000)};
}

void wait_for_calls(const GpuCommunicator& comm) {
  CallOutcomes& calls = comm.outcomes();
  if (calls.accepted() > 0) calls.wait(calls.accepted(), Seconds(std::numeric_limits<double>::infinity()));
}

// Waits for this rank's calls, and throws if its node cannot go on. Says whether they have all finished.
bool finish_calls(const GpuCommunicator& comm) {
  CallOutcomes& calls = comm.outcomes();
  try {
    wait_for_calls(comm);
    calls.throw_if_failed();
    return true;
  } catch (const GpuFailure& failure) {
    if (failure.status != ALLSUM_PEER_LOST) throw;
    if (!failure.spares_node) throw given_up(comm.topology().rank(), failure.what());
    if (calls.has_been_ended()) throw;
    return false;
  }
}

// The ranks of a job on one node, which has closed its world, meet in shared memory. Otherwise a dead one
// would keep the others waiting to open it. Says whether they need the world.
bool meet_on_node(GpuCommunicator& comm, Wish wish) {
  const std::optional<int> leaver = comm.meet_neighbours(wish == Wish::kLeave);
  if (wish == Wish::kLeave) return false;
  if (leaver) {
    comm.outcomes().end(given_up(comm.topology().rank(), cat("rank ", *leaver, " of its node has left")));
    comm.outcomes().throw_if_failed();
  }
  require(comm.settings().has_pool || wish == Wish::kStay,
          "no rank has been lost, and ALLSUM_SERVERS is not set");
  return comm.settings().has_pool;
}

CommPointer make_change(GpuCommunicator& comm, Wish wish) {
  World& world = comm.world();
  if (!finish_calls(comm) && wish == Wish::kStay) wish = Wish::kShrink;
  if (!world.is_open() && meet_on_node(comm, wish)) world.create(comm.settings());
  if (wish == Wish::kLeave) {
    if (world.is_open()) world.leave();
    comm.outcomes().end(GpuFailure(ALLSUM_ABORTED, "the communicator is closed: this rank has left the job"));
    return nullptr;
  }
  if (wish == Wish::kShrink) {
    world.shrink();
  } else if (!world.is_open() || !world.regroup()) {
    return nullptr;
  }
  CommPointer next =
      Succession(world, comm.settings(), candidate_of(comm, wish == Wish::kShrink), &comm).run();
  if (!next) return nullptr;
  next->outcomes().set_exit_on_failure(comm.outcomes().exits_on_failure());
  comm.outcomes().end(
      GpuFailure(ALLSUM_ABORTED, "the communicator is closed: the job has a later generation"));
  return next;
}

CommPointer change_or_fail(GpuCommunicator& comm, Wish wish) {
  if (wish != Wish::kLeave) require_own_nccl_ids(comm.settings(), comm.topology().local_size());
  try {
    return make_change(comm, wish);
  } catch (const std::exception&) {
    const GpuFailure failure = current_failure();
    if (failure.status == ALLSUM_INVALID_ARGUMENT && !comm.world().is_open()) throw;
    comm.abort(failure);  // or the others would wait for this rank's next step
    throw;
  }
}

}  // namespace

CommPointer shrink(GpuCommunicator& ended) { return change_or_fail(ended, Wish::kShrink); }

CommPointer regroup(GpuCommunicator& comm) {
  wait_for_calls(comm);  // a failed one must not pass unseen, and the caller can still shrink
  return change_or_fail(comm, Wish::kStay);
}

void leave(GpuCommunicator& comm) { change_or_fail(comm, Wish::kLeave); }

CommPointer join(const CudaSettings& given) {
  require_own_nccl_ids(given, given.network.world_size);
  // What can fail on this node alone does so before the members are troubled.
  const Gpu gpu(given.device);
  if (given.network.world_size > 1) nccl();
  const CudaSettings settings = for_later_generations(given, gpu.ordinal());
  const Candidate self{.peer = own_info(settings, gpu), .party_size = given.network.world_size};
  World world;
  world.join(given);
  return Succession(world, settings, self, nullptr).run();
}

void exclude(GpuCommunicator& comm, std::span<const int> ranks) {
  const Topology& topology = comm.topology();
  std::vector<int> whole_nodes;
  std::optional<int> neighbour;
  for (const int rank : ranks) {
    require(rank >= 0 && rank < topology.world_size() && rank != topology.rank(), "cannot exclude ", rank,
            ": it is not another of the ", topology.world_size(), " ranks");
    const int node = topology.position_of(rank).host;
    if (node == topology.node()) neighbour = rank;
    for (int local_rank = 0; local_rank < topology.local_size(); ++local_rank)
      whole_nodes.push_back(topology.rank_at(node, local_rank));
  }
  std::erase(whole_nodes, topology.rank());
  comm.world().exclude(whole_nodes);
  for (const int rank : ranks) comm.exclude_from_rails(topology.position_of(rank).host);
  if (!neighbour) return;
  // This rank now aborts the world, which must first pass the exclusion on: the neighbour may be hung.
  for (const PollBackoff backoff; comm.world().is_open() && !comm.world().failure(); backoff.sleep()) {
    if (backoff.waited() > Seconds(1)) break;
  }
  comm.outcomes().fail(
      GpuFailure(ALLSUM_PEER_LOST, "the program has excluded rank ", *neighbour, ", and with it this node")
          .blaming({*neighbour}));
}

}  // namespace allsum::cuda
