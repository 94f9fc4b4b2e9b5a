#include "client/nccl/split/remake.hpp"

#include <algorithm>
#include <array>
#include <chrono>
#include <cstring>
#include <thread>
#include <utility>

namespace allsum::nccl::split {
namespace {

constexpr std::chrono::milliseconds kPause(1);

constinit std::atomic<bool> has_heard = false;
constinit std::atomic<size_t> listens = 0;
// For the last communicator of each size: its nodes, or 0 if it cannot gain. A notice does not say which
// communicator it is about, and a wrong guess costs only time or the gain.
constinit std::array<std::atomic<uint16_t>, 1 << 16> nodes_by_ranks{};

std::atomic<uint16_t>& nodes_of(size_t ranks) { return nodes_by_ranks[ranks % nodes_by_ranks.size()]; }

Comm load(Comm& written_by_nccl) { return std::atomic_ref(written_by_nccl).load(); }

// It also has NCCL clear up after the communicator's last non-blocking call.
int ranks_of(Comm comm) {
  int ranks = 0;
  if (comm != nullptr) real_nccl()->count(comm, &ranks);
  return ranks;
}

}  // namespace

constinit const SplitNotices kNotices{.on_communicator =
                                          [](size_t ranks, size_t nodes, bool may_gain) {
                                            nodes_of(ranks) = may_gain ? static_cast<uint16_t>(nodes) : 0;
                                            has_heard = true;
                                          },
                                      .on_listen = [] { ++listens; }};

bool has_had_notices() { return has_heard; }

Status Remake::split(Comm parent, int colour, int key, Comm* result, void* config) {
  if (!listens_before_) listens_before_ = listens;
  Split& split = splits_.emplace_back(parent, nodes_of(ranks_of(parent)), result);
  if (config != nullptr) {
    // It begins with its size.
    split.config.resize(*static_cast<const size_t*>(config));
    std::memcpy(split.config.data(), config, split.config.size());
  }
  *result = nullptr;
  return real_nccl()->split(parent, colour, key, &split.child, config);
}

bool Remake::has_children() {
  return std::ranges::all_of(splits_, [](Split& split) { return load(split.child) != nullptr; });
}

// NCCL reports a failed split as the parent's error.
bool Remake::await_children() {
  for (Split& split : splits_) {
    for (Status state = kInProgress; state != kSuccess || load(split.child) == nullptr;) {
      std::this_thread::sleep_for(kPause);
      const std::lock_guard lock(using_parents_);
      if (is_cancelled_ || has_failed(real_nccl()->get_async_error(split.parent, &state)) ||
          has_failed(state))
        return false;
    }
  }
  return true;
}

// After an error the program gets the child, in which NCCL has recorded it.
Status Remake::split_again() {
  const Status status = split_children();
  if (status == kSuccess) keep_the_better();
  if (!is_cancelled_) return status;
  for (Split& split : splits_) {
    real_nccl()->abort(split.child);
    real_nccl()->abort(load(split.grandchild));
  }
  return status;
}

Status Remake::split_children() {
  // If NCCL tried CollNet for a child, it would not for the grandchild.
  const bool was_denied = listens == listens_before_;
  Status status = real_nccl()->group_start();
  for (Split& split : splits_) {
    const bool gains =
        was_denied && split.parent_nodes != 0 && nodes_of(ranks_of(split.child)) == split.parent_nodes;
    // With equal keys the ranks keep their order.
    if (!has_failed(status)) {
      status = real_nccl()->split(split.child, gains ? 0 : kNoColour, 0, &split.grandchild,
                                  split.config.empty() ? nullptr : split.config.data());
    }
  }
  if (const Status end = real_nccl()->group_end(); !has_failed(status)) status = end;
  for (const Split& split : splits_) {
    if (!has_failed(status)) status = await(split.child);
  }
  return status;
}

Status Remake::await(Comm comm) const {
  Status state = kInProgress;
  while (!is_cancelled_ && !has_failed(real_nccl()->get_async_error(comm, &state)) && state == kInProgress)
    std::this_thread::sleep_for(kPause);
  return state == kInProgress ? kSystemError : state;
}

void Remake::keep_the_better() {
  for (Split& split : splits_) {
    if (ranks_of(split.child) == ranks_of(load(split.grandchild))) std::swap(split.child, split.grandchild);
  }
  // Not aborted: a slower rank may still be using the child to finish its second split.
  for (Split& split : splits_) {
    if (const Comm other = std::exchange(split.grandchild, nullptr)) real_nccl()->destroy(other);
  }
}

// A program may wait for the parent and then read its result, or wait for its result and then use the parent.
// So to is_pending_for() this is one step.
void Remake::hand_over() {
  const std::lock_guard lock(handing_over_);
  if (!std::exchange(is_pending_, false)) return;
  for (Split& split : splits_) std::atomic_ref(*split.result).store(load(split.child));
}

bool Remake::is_pending_for(Comm parent) {
  const std::lock_guard lock(handing_over_);
  return is_pending_ && std::ranges::find(splits_, parent, &Split::parent) != splits_.end();
}

void Remake::cancel() {
  const std::scoped_lock lock(using_parents_, handing_over_);
  is_cancelled_ = std::exchange(is_pending_, false) || is_cancelled_;
}

}  // namespace allsum::nccl::split
