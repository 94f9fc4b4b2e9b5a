#include "client/cuda/world.hpp"

#include <algorithm>
#include <numeric>

namespace allsum::cuda {
namespace {

// Ranks wait in it both for one another's set-up and for one another's next regrouping.
allsum_options world_options(const CudaSettings& settings) {
  allsum_options options = settings.network;
  options.timeout_seconds = std::max(settings.timeout, settings.join_timeout).count();
  options.join_timeout_seconds = settings.join_timeout.count();
  return options;
}

std::vector<int> ranks_of(const allsum_comm* comm) {
  std::vector<int> ranks(allsum_comm_world_size(comm));
  std::iota(ranks.begin(), ranks.end(), 0);
  return ranks;
}

}  // namespace

void World::create(const CudaSettings& settings) {
  const allsum_options options = world_options(settings);
  allsum_comm* comm = nullptr;
  allsum::check(allsum_comm_create(&options, &comm));
  const Handle created(comm, allsum_comm_destroy);
  replace(created, ranks_of(comm));
  if (settings.join_timeout < settings.timeout) exchange_limit_ = settings.join_timeout;
}

void World::join(const CudaSettings& settings) {
  allsum_options options = world_options(settings);
  if (!options.party) options.party = settings.host_id.c_str();
  allsum_comm* comm = nullptr;
  allsum::check(allsum_comm_join(&options, &comm));
  replace({comm, allsum_comm_destroy}, {});
}

void World::shrink() {
  allsum_comm* next = nullptr;
  check_status(allsum_comm_shrink(current().get(), &next));
  move_on(next);
}

bool World::regroup() {
  allsum_comm* next = nullptr;
  check_status(allsum_comm_regroup(current().get(), &next));
  if (next) move_on(next);
  return next != nullptr;
}

void World::leave() { check_status(allsum_comm_leave(current().get())); }

void World::take_over(World& other) {
  const Handle comm = other.current();
  other.close();
  replace(comm, ranks_of(comm.get()));
}

void World::close() { replace(nullptr, {}); }

void World::move_on(allsum_comm* next) {
  const Handle comm(next, allsum_comm_destroy);
  exchange_limit_.reset();
  std::vector<int> gone(world_size());
  allsum_change change{sizeof change};
  check_status(allsum_comm_change(next, &change, gone.data(), static_cast<int>(gone.size())));
  gone.resize(change.gone_count);
  std::vector<int> staying;
  for (int rank = 0; rank < std::ssize(users_ranks_); ++rank) {
    if (!std::ranges::binary_search(gone, rank)) staying.push_back(users_ranks_[rank]);
  }
  replace(comm, std::move(staying));
}

// The old communicator is destroyed outside the lock, since that waits for the other ranks.
void World::replace(Handle next, std::vector<int> users_ranks) {
  {
    const std::lock_guard lock(mutex_);
    comm_.swap(next);
    users_ranks_ = std::move(users_ranks);
  }
  if (is_aborted()) allsum_comm_abort(current().get());
}

World::Handle World::current() const {
  const std::lock_guard lock(mutex_);
  return comm_;
}

// An all-reduce and not an all-gather, since all survivors are sure to agree on whether that has finished.
void World::gather(std::span<const std::byte> mine, std::span<std::byte> all) {
  constexpr const char* kPrefix = "while setting up the GPUs: ";
  const Handle comm = current();
  std::ranges::fill(all, std::byte{});
  std::ranges::copy(mine, all.subspan(rank() * mine.size()).begin());
  allsum_ticket ticket = 0;
  check_status(
      allsum_iallreduce(comm.get(), all.data(), all.data(), all.size(), ALLSUM_UINT8, ALLSUM_SUM, &ticket),
      kPrefix);
  if (exchange_limit_ &&
      allsum_wait_for(comm.get(), ticket, exchange_limit_->count()) == ALLSUM_IN_PROGRESS) {
    abort(GpuFailure(ALLSUM_TIMED_OUT, "another rank did not set up its GPU within ",
                     format_seconds(*exchange_limit_)));
  }
  check_status(allsum_wait(comm.get(), ticket), kPrefix);
}

std::optional<GpuFailure> World::failure() const {
  const Handle comm = current();
  if (!comm) return std::nullopt;
  const Error error = Error::of(comm.get());
  return error.status() == ALLSUM_OK ? std::nullopt : std::optional(translate(error, ""));
}

void World::check_status(allsum_status status, const char* prefix) const {
  if (status != ALLSUM_OK) throw translate(Error::of(), prefix);
}

GpuFailure World::translate(const Error& error, const char* prefix) const {
  const std::lock_guard lock(mutex_);
  if (abort_reason_) return *abort_reason_;
  GpuFailure failure(error, prefix);
  failure.ranks.reset();
  for (const int rank : error.ranks()) {
    if (rank < std::ssize(users_ranks_)) failure.ranks[users_ranks_[rank]] = true;
  }
  return failure;
}

void World::exclude(const std::vector<int>& ranks) {
  std::unique_lock lock(mutex_);
  const Handle comm = comm_;
  std::vector<int> here;
  for (int rank = 0; rank < std::ssize(users_ranks_); ++rank) {
    if (std::ranges::count(ranks, users_ranks_[rank]) > 0) here.push_back(rank);
  }
  lock.unlock();
  if (comm) check_status(allsum_comm_exclude(comm.get(), here.data(), static_cast<int>(here.size())));
}

void World::abort(const GpuFailure& why) {
  {
    const std::lock_guard lock(mutex_);
    if (!abort_reason_) abort_reason_ = why;
  }
  allsum_comm_abort(current().get());
}

bool World::is_aborted() const {
  const std::lock_guard lock(mutex_);
  return abort_reason_.has_value();
}

}  // namespace allsum::cuda
