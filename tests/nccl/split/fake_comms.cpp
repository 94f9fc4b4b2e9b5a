#include "tests/nccl/split/fake_comms.hpp"

#include <algorithm>
#include <cstring>
#include <utility>

#include "common/config/environment.hpp"

using namespace allsum;
using namespace allsum::driver;

namespace {

constexpr int kInternalError = 3, kInvalidArgument = 4;

struct Split {
  ncclComm* parent;
  int colour;
  int key;
  ncclComm** child;
  ncclConfig config;
};

thread_local int depth = 0;
thread_local std::vector<Split> queued;

size_t own_place(const std::vector<size_t>& world_ranks) {
  return static_cast<size_t>(std::ranges::find(world_ranks, FileBootstrap().rank()) - world_ranks.begin());
}

void run(const Split& split) {
  ncclComm& parent = *split.parent;
  const std::string name = cat(parent.name, "-", ++parent.splits, ".", split.colour);
  Handle mine{};
  const std::array<int, 2> wish = {split.colour, split.key};
  std::memcpy(mine.data(), wish.data(), sizeof wish);
  const std::vector<Handle> all = parent.ranks.all_gather(mine, &parent.is_aborted);
  std::multimap<int, size_t> by_key;
  for (size_t rank = 0; rank < all.size(); ++rank) {
    std::array<int, 2> theirs{};
    std::memcpy(theirs.data(), all[rank].data(), sizeof theirs);
    if (theirs[0] == split.colour) by_key.emplace(theirs[1], parent.world_ranks[rank]);
  }
  if (split.colour < 0) return;
  std::vector<size_t> members;
  for (const auto& [key, rank] : by_key) members.push_back(rank);
  std::atomic_ref(*split.child).store(new ncclComm(name, members, &parent, split.config));
}

// As in NCCL, a non-blocking split gives success at once, and the parent's state shows when it has finished.
int launch(const std::vector<Split>& splits) {
  if (splits.empty()) return 0;
  for (const Split& split : splits) split.parent->state = ncclInProgress;
  const std::shared_future job = std::async(std::launch::async, [splits] {
    int result = 0;
    try {
      for (const Split& split : splits) run(split);
    } catch (const std::logic_error&) {
      result = kInternalError;
    }
    for (const Split& split : splits) split.parent->state = result;
  });
  for (const Split& split : splits) split.parent->job = job;
  if (!splits.front().parent->config.is_blocking) return 0;
  job.get();
  return splits.front().parent->state;
}

// NCCL too asks through the exported function, and so through any that is preloaded.
bool is_ready(ncclComm* comm) {
  int state = 0;
  return ncclCommGetAsyncError(comm, &state) == 0 && state == 0;
}

}  // namespace

ncclComm::ncclComm(std::string its_name, std::vector<size_t> its_world_ranks, const ncclComm* parent,
                   ncclConfig its_config)
    : name(std::move(its_name)),
      world_ranks(std::move(its_world_ranks)),
      config(its_config),
      ranks(name, own_place(world_ranks), world_ranks.size()) {
  const size_t gpus = std::stoul(config::variable("DRIVER_GPUS").value_or("1"));
  std::vector<size_t> firsts;
  for (const size_t rank : world_ranks) {
    if (std::ranges::none_of(firsts, [&](size_t first) { return first / gpus == rank / gpus; }))
      firsts.push_back(rank);
  }
  nodes = firsts.size();
  if (nodes > 2 && (parent == nullptr || !parent->has_collnet || parent->nodes != nodes)) {
    if (const size_t place = own_place(firsts); place < nodes)
      error_of([&] { chain.emplace(fake, heads.emplace(name + "-heads", place, nodes)); });
    has_collnet = ranks.all_gather({std::byte{chain.has_value()}}).front()[0] != std::byte{0};
  }
  const auto& table = fake.library.table<abi::TunerV3>("ncclTunerPlugin_v3");
  void* context = nullptr;
  check(table.init(world_ranks.size(), nodes, print_log, &context));
  tuner = {context, table.destroy};
  ++alive;
  ++made;
}

ncclComm::~ncclComm() {
  if (job.valid()) job.wait();
  --alive;
}

int ncclCommSplit(ncclComm* parent, int colour, int key, ncclComm** child, ncclConfig* config) {
  if (!is_ready(parent)) return kInvalidArgument;
  *child = nullptr;
  queued.push_back({parent, colour, key, child, config != nullptr ? *config : parent->config});
  return depth == 0 ? launch(std::exchange(queued, {})) : 0;
}

int ncclGroupStart() {
  ++depth;
  return 0;
}

int ncclGroupEnd() { return --depth == 0 ? launch(std::exchange(queued, {})) : 0; }

int ncclGroupSimulateEnd(void* /*estimate*/) {
  --depth;
  return 0;
}

int ncclCommGetAsyncError(ncclComm* comm, int* state) {
  *state = comm->state;
  return 0;
}

int ncclCommCount(ncclComm* comm, int* ranks) {
  *ranks = static_cast<int>(comm->world_ranks.size());
  return is_ready(comm) ? 0 : kInvalidArgument;
}

int ncclCommAbort(ncclComm* comm) {
  if (comm != nullptr) comm->is_aborted = true;
  delete comm;
  return 0;
}

int ncclCommDestroy(ncclComm* comm) {
  expect(is_ready(comm), "only a communicator that is ready to be destroyed");
  delete comm;
  return 0;
}
