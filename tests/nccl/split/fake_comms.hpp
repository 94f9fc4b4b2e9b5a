// NCCL's functions for making communicators, as far as ncclCommSplit needs them, over the real plugin. A node
// has DRIVER_GPUS ranks. As in NCCL 2.22 and later, a child with as many nodes as a parent that has CollNet
// gets none.
#pragma once

#include <atomic>
#include <future>

#include "tests/nccl/driver/algorithms.hpp"

// NOLINTBEGIN(readability-identifier-naming): NCCL's names
struct ncclConfig {
  size_t size = sizeof(ncclConfig);
  bool is_blocking = true;
};

struct ncclComm {
  // `world_ranks` are in the order of its ranks.
  ncclComm(std::string its_name, std::vector<size_t> its_world_ranks, const ncclComm* parent,
           ncclConfig its_config);
  ~ncclComm();

  static inline std::atomic<int> alive = 0;
  static inline std::atomic<int> made = 0;

  std::string name;
  std::vector<size_t> world_ranks;
  ncclConfig config;
  allsum::driver::FileBootstrap ranks;
  size_t nodes = 0;
  bool has_collnet = false;
  int splits = 0;
  std::atomic<int> state = 0;
  std::atomic<bool> is_aborted = false;
  std::shared_future<void> job;

  allsum::driver::FakeNccl fake;
  std::unique_ptr<void, allsum::driver::abi::Result (*)(void*)> tuner{nullptr, nullptr};
  // On the first rank of each node.
  std::optional<allsum::driver::FileBootstrap> heads;
  std::optional<allsum::driver::Chain> chain;
};

#pragma GCC visibility push(default)
extern "C" {
constexpr int ncclInProgress = 7;
int ncclCommSplit(ncclComm* parent, int colour, int key, ncclComm** child, ncclConfig* config);
int ncclGroupStart();
int ncclGroupEnd();
int ncclGroupSimulateEnd(void* estimate);
int ncclCommGetAsyncError(ncclComm* comm, int* state);
int ncclCommCount(ncclComm* comm, int* ranks);
int ncclCommAbort(ncclComm* comm);
int ncclCommDestroy(ncclComm* comm);
}
#pragma GCC visibility pop
// NOLINTEND(readability-identifier-naming)
