// Runs jobs on the fake CUDA, with a thread for each rank.
#pragma once

#include <allsum/cuda.h>

#include <barrier>
#include <functional>
#include <string>
#include <vector>

#include "tests/cuda/checked_call.hpp"
#include "tests/cuda/fake_cuda/fake_cuda.hpp"
#include "tests/support/reducer.hpp"

namespace allsum::test {

inline constexpr size_t kSlice = 1024;
inline constexpr size_t kSlots = 3;
inline constexpr size_t kCount = 5003;  // enough slices to reuse each slot several times

struct Setup {
  allsum_options network = ALLSUM_OPTIONS_INIT;
  allsum_cuda_options cuda = ALLSUM_CUDA_OPTIONS_INIT;
};

// Two reducers, for the whole program.
inline Pool& pool() {
  static Pool reducers(2);
  return reducers;
}

struct Shape {
  int nodes = 2;
  int gpus = 2;
  fake_cuda::Behaviour behaviour;
  bool interleaved = false;                // ranks are dealt to the nodes in turn
  std::string servers = pool().servers();  // empty for no pool
  double timeout_seconds = 60;
  std::function<void(Setup&)> adjust = {};  // on each rank's thread
  int joiners = 0;  // the GPUs of a further node, whose threads start with no communicator
};

// In the first generation, `rank` is also its GPU's ordinal.
struct Rank : GpuRank {
  Rank(int ordinal, std::barrier<>& all, Setup& own)
      : GpuRank(ordinal), gpu(ordinal), barrier(all), setup(own) {}
  void meet() const { barrier.arrive_and_wait(); }

  allsum_status join_running_job() {
    allsum_cuda_comm* joined = nullptr;
    const allsum_status status = allsum_cuda_comm_join(&setup.network, &setup.cuda, &joined);
    return adopt(status, joined);
  }

  int gpu;
  std::barrier<>& barrier;
  Setup& setup;
};

// Runs `body` on every rank. Fails the test if one throws, or if anything of CUDA's is left over.
void run(const Shape& shape, const std::function<void(Rank&)>& body);

// Runs `inject` on rank 1 while `call`, which every rank queues, is stuck on that rank's GPU.
void fail_midway(Rank& rank, CheckedCall& call, void (*inject)(Rank&));
inline void abort_own(Rank& rank) { allsum_cuda_comm_abort(rank.comm); }
inline void fault_gpu(Rank& rank) { fake_cuda::fault(rank.rank); }
inline void break_nccl(Rank& rank) { fake_cuda::break_nccl(rank.rank); }

// allsum_cuda_comm_failure as "mismatch, ranks [0 1], call 2, reducer none: the message".
std::string describe_failure(allsum_cuda_comm* comm);
// How creation ends on each rank: empty, or as describe_failure gives it.
std::vector<std::string> creation_outcomes(const Shape& shape, const std::function<void(Rank&)>& body = {});

// Throws unless the status is the one wanted and describe_failure has the words.
void expect_failure(allsum_status actual, allsum_status wanted, const std::string& words);

// Sleeps before a check that something has not happened. Load can make that check miss a bug, but not fail.
// The variable SECONDS_TO_GO_WRONG sets how long.
void give_time_to_go_wrong();

}  // namespace allsum::test
