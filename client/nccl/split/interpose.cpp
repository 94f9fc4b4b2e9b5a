// libnccl-split-allsum.so, which `allsum run` preloads. It stands in for ncclCommSplit, so that children use
// the reducers too (see remake.hpp), and for the functions that end a split or ask about one.
#include <algorithm>
#include <memory>
#include <thread>
#include <utility>

#include "client/nccl/split/remake.hpp"

namespace allsum::nccl::split {
namespace {

// A Remake that finishes on a thread of its own. It is never freed, since after an error or an abort NCCL's
// thread may still write to it. The list grows by single stores, so that it needs no lock.
struct Background {
  std::unique_ptr<Remake> remake;
  Background* older;
};

constinit std::atomic<Background*> newest = nullptr;
constinit std::atomic<int> running_threads = 0;

constinit thread_local int group_depth = 0;
constinit thread_local Remake* grouped = nullptr;

// NCCL itself asks for a communicator's error in every call, so this is cheap while no split is under way.
Remake* pending_for(Comm parent) {
  if (running_threads == 0) return nullptr;
  for (const Background* each = newest; each != nullptr; each = each->older) {
    if (each->remake->is_pending_for(parent)) return each->remake.get();
  }
  return nullptr;
}

// A new thread has no CUDA context, and NCCL would give it one on GPU 0, which takes memory there.
void finish_in_background(Remake& remake) {
  const auto get_context = reinterpret_cast<int (*)(void**)>(find_later("cuCtxGetCurrent"));
  const auto set_context = reinterpret_cast<int (*)(void*)>(find_later("cuCtxSetCurrent"));
  void* context = nullptr;
  if (get_context != nullptr) get_context(&context);
  ++running_threads;
  std::thread([&remake, set_context, context] {
    if (context != nullptr) set_context(context);
    if (remake.await_children()) remake.split_again();
    remake.hand_over();
    --running_threads;
  }).detach();
}

// `status` is what NCCL's own call gave.
Status conclude(std::unique_ptr<Remake> remake, Status status) {
  if (status == kSuccess && remake->has_children()) {
    status = remake->split_again();
    remake->hand_over();
    return status;
  }
  auto* kept = new Background{std::move(remake), newest};
  while (!newest.compare_exchange_weak(kept->older, kept)) {
  }
  has_failed(status) ? kept->remake->hand_over() : finish_in_background(*kept->remake);
  return status;
}

template <class End>
Status end_group(const End& end) {
  group_depth = std::max(group_depth - 1, 0);
  std::unique_ptr<Remake> remake(group_depth == 0 ? std::exchange(grouped, nullptr) : nullptr);
  const Status status = end();
  return remake ? conclude(std::move(remake), status) : status;
}

template <class Body>
Status with_nccl(const Body& body) noexcept {
  try {
    const RealNccl* nccl = real_nccl();
    return nccl != nullptr ? body(*nccl) : kSystemError;
  } catch (const std::exception&) {
    return kSystemError;
  }
}

}  // namespace

#pragma GCC visibility push(default)
// NOLINTBEGIN(readability-identifier-naming): NCCL's names
extern "C" {

const SplitNotices* allsum_nccl_split_notices() { return &kNotices; }

Status ncclCommSplit(Comm parent, int colour, int key, Comm* child, void* config) {
  return with_nccl([&](const RealNccl& nccl) {
    if (!has_had_notices() || colour == kNoColour || parent == nullptr || child == nullptr)
      return nccl.split(parent, colour, key, child, config);
    if (group_depth > 0) {
      if (grouped == nullptr) grouped = new Remake;
      return grouped->split(parent, colour, key, child, config);
    }
    auto remake = std::make_unique<Remake>();
    const Status status = remake->split(parent, colour, key, child, config);
    return conclude(std::move(remake), status);
  });
}

Status ncclGroupStart() {
  return with_nccl([](const RealNccl& nccl) {
    ++group_depth;
    return nccl.group_start();
  });
}

Status ncclGroupEnd() {
  return with_nccl([](const RealNccl& nccl) { return end_group(nccl.group_end); });
}

Status ncclGroupSimulateEnd(void* estimate) {
  return with_nccl(
      [&](const RealNccl& nccl) { return end_group([&] { return nccl.group_simulate_end(estimate); }); });
}

Status ncclCommGetAsyncError(Comm comm, Status* state) {
  return with_nccl([&](const RealNccl& nccl) {
    if (state == nullptr || pending_for(comm) == nullptr) return nccl.get_async_error(comm, state);
    *state = kInProgress;
    return kSuccess;
  });
}

Status ncclCommAbort(Comm comm) {
  return with_nccl([&](const RealNccl& nccl) {
    while (Remake* remake = pending_for(comm)) remake->cancel();
    return nccl.abort(comm);
  });
}
}
// NOLINTEND(readability-identifier-naming)
#pragma GCC visibility pop

}  // namespace allsum::nccl::split
