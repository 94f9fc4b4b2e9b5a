#include "client/cuda/node_shared_state.hpp"

#include <fcntl.h>
#include <sys/mman.h>

#include <algorithm>
#include <cerrno>
#include <utility>

#include "common/net/socket.hpp"

namespace allsum::cuda {
namespace {

void* map_shared(const std::string& name, size_t bytes, bool create) {
  const net::Fd file(shm_open(name.c_str(), O_RDWR | (create ? O_CREAT | O_EXCL : 0), 0600));
  if (!file) return MAP_FAILED;
  // Allocating the pages now turns a full /dev/shm into an error here, not a SIGBUS later.
  if (const int error = create ? posix_fallocate(file.get(), 0, static_cast<off_t>(bytes)) : 0) {
    errno = error;
    return MAP_FAILED;
  }
  return mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_SHARED, file.get(), 0);
}

}  // namespace

NodeSharedState::NodeSharedState(const Topology& topology, std::string name) : topology_(topology) {
  const auto count = static_cast<size_t>(topology.local_size());
  const bool create = topology.local_rank() == 0;
  void* memory = count > 1 ? map_shared(name, count * sizeof(LocalRankState), create)
                           : mmap(nullptr, sizeof(LocalRankState), PROT_READ | PROT_WRITE,
                                  MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  const int error = errno;
  if (count > 1) name_ = std::move(name);
  if (memory == MAP_FAILED) {
    remove_name();
    throw GpuFailure(ALLSUM_SYSTEM_ERROR,
                     "cannot share memory with the other ranks of this node: ", net::error_text(error),
                     ". Ranks with different /dev/shm need different values of NCCL_HOSTID");
  }
  states_ = {static_cast<LocalRankState*>(memory), count};
  if (!create) return;
  for (LocalRankState& state : states_) state.alive.initialise();
}

NodeSharedState::~NodeSharedState() {
  remove_name();
  munmap(states_.data(), states_.size_bytes());
}

void NodeSharedState::remove_name() {
  if (!name_.empty()) shm_unlink(name_.c_str());
  name_.clear();
}

void NodeSharedState::mark_alive() {
  proxy_thread_.check();
  mine().alive.raise();
}

void NodeSharedState::mark_gone() {
  proxy_thread_.check();
  mine().alive.lower();
}

void NodeSharedState::announce(uint64_t call, const Signature& signature) {
  proxy_thread_.check();
  mine().signatures[call % 2] = signature;
  mine().announced = call;
}

std::optional<int> NodeSharedState::absent_from(uint64_t call) const {
  std::optional<int> absent;
  for (const LocalRankState& state : states_) {
    if (state.announced < call) {
      if (!absent) absent = rank_of(state);
    } else if (state.signatures[call % 2] != mine().signatures[call % 2]) {
      throw_mismatch(call, topology_.rank(), describe(mine().signatures[call % 2]), rank_of(state),
                     describe(state.signatures[call % 2]));
    }
  }
  return absent;
}

uint64_t NodeSharedState::returned_to_all() const {
  uint64_t least = mine().returned;
  for (const LocalRankState& state : states_) least = std::min(least, state.returned.load());
  return least;
}

uint64_t NodeSharedState::finished_by_all() const {
  uint64_t least = mine().finished;
  for (const LocalRankState& state : states_) least = std::min(least, state.finished.load());
  return least;
}

std::optional<int> NodeSharedState::lost_before(uint64_t call) {
  for (LocalRankState& state : states_) {
    if (&state != &mine() && state.alive.is_gone() && state.finished < call) return rank_of(state);
  }
  return std::nullopt;
}

void NodeSharedState::publish(const GpuFailure& failure) {
  mine().failure = failure;
  mine().spares_node = failure.spares_node;
  mine().failed = true;
}

std::optional<GpuFailure> NodeSharedState::neighbours_failure() const {
  for (const LocalRankState& state : states_) {
    if (!state.failed) continue;
    const allsum_status status = state.failure.status;
    const std::string text =
        cat("rank ", rank_of(state), " on this node reports: ", state.failure.text.data());
    if (status == ALLSUM_ABORTED || status == ALLSUM_SYSTEM_ERROR || status == ALLSUM_INVALID_ARGUMENT)
      return GpuFailure(ALLSUM_PEER_LOST, text).blaming({rank_of(state)});
    GpuFailure failure(state.failure);
    client::copy_text(text, failure.text);
    failure.spares_node = state.spares_node;
    return failure;
  }
  return std::nullopt;
}

void NodeSharedState::exclude(int node) {
  mine().excluded[node] = true;
  ++mine().exclusions;
}

uint64_t NodeSharedState::exclusions() const {
  uint64_t count = 0;
  for (const LocalRankState& state : states_) count += state.exclusions;
  return count;
}

bool NodeSharedState::is_excluded(int node) const {
  return std::ranges::any_of(states_,
                             [=](const LocalRankState& state) { return state.excluded[node].load(); });
}

void NodeSharedState::come_to_meeting(bool leaves) {
  if (leaves) mine().leaves_at = mine().meetings + 1;
  ++mine().meetings;
}

std::optional<int> NodeSharedState::absent_from_meeting() {
  std::optional<int> absent;
  for (LocalRankState& state : states_) {
    if (state.meetings >= mine().meetings) continue;
    absent = rank_of(state);
    // Asked again, since it may have come and gone in between.
    if (state.alive.is_gone() && state.meetings < mine().meetings)
      throw given_up(topology_.rank(), cat("rank ", *absent, " died or left")).blaming({*absent});
  }
  return absent;
}

std::optional<int> NodeSharedState::leaver() const {
  for (const LocalRankState& state : states_) {
    if (state.leaves_at == mine().meetings) return rank_of(state);
  }
  return std::nullopt;
}

bool NodeSharedState::neighbour_may_exit() {
  return std::ranges::any_of(states_, [this](LocalRankState& state) {
    return &state != &mine() && state.may_exit && !state.alive.is_gone();
  });
}

}  // namespace allsum::cuda
