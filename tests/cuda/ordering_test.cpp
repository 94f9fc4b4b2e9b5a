// Each test stops one stage, and looks at what the others do meanwhile.
#include <thread>

#include "tests/cuda/world.hpp"
#include "tests/support/catch.hpp"

namespace allsum::test {
namespace {

using fake_cuda::activity;
using fake_cuda::Work;

void finish(const Rank& rank, const CheckedCall& call) {
  call.verify();
  ok(allsum_cuda_test(rank.comm, allsum_cuda_last_ticket(rank.comm)));
}

void expect_unfinished(const Rank& rank) {
  expect(cudaStreamQuery(rank.streams[0]) == cudaErrorNotReady, "a stream that is still waiting");
  expect(allsum_cuda_wait_for(rank.comm, 1, 0.001) == ALLSUM_IN_PROGRESS, "a call in progress");
}

}  // namespace

TEST_CASE("a call returns at once, and waits for whichever stage is slow", "[waits]") {
  const Work slow = GENERATE(Work::kOnDevice, Work::kToHost, Work::kFromHost, Work::kCollective);
  run({2, 2}, [&](Rank& rank) {
    CheckedCall call({.count = kCount}, rank);
    if (rank.rank == 3) fake_cuda::hold(3, slow);
    ok(call.queue());
    rank.meet();
    give_time_to_go_wrong();
    expect_unfinished(rank);
    rank.meet();
    fake_cuda::resume(rank.rank, slow);
    finish(rank, call);
  });
}

TEST_CASE("waiting for the network holds no SM and no other stream", "[waits]") {
  // Rail 0 gets its results, and rail 1 does not, since rank 3 sends nothing.
  run({2, 2}, [](Rank& rank) {
    CheckedCall call({.count = kSlice / sizeof(float) * 2}, rank);
    const Memory other = on_gpu(8);
    if (rank.rank == 3) fake_cuda::hold(3, Work::kToHost);
    ok(call.queue());
    if (rank.rank == 0) {
      wait_until("rail 0 to finish", [&] {
        allsum_counters counters{sizeof counters};
        ok(allsum_comm_counters(allsum_cuda_comm_network(rank.comm), &counters));
        return counters.calls == 2;
      });
      give_time_to_go_wrong();
      wait_until(
          "no NCCL kernel", [] { return activity(0).collectives + activity(1).collectives == 0; },
          Seconds(5));
      ok(cudaMemcpyAsync(other.get(), other.get() + 4, 4, cudaMemcpyDeviceToDevice, rank.streams[1]));
      ok(cudaStreamSynchronize(rank.streams[1]));
      expect_unfinished(rank);
      fake_cuda::resume(3, Work::kToHost);
    }
    finish(rank, call);
  });
}

TEST_CASE("creation leaves the GPU idle", "[waits]") {
  std::jthread timer;
  const auto slow_nccl = [&](Setup& setup) {
    if (setup.network.rank != 0) return;
    fake_cuda::hold(0, Work::kCollective);
    timer = std::jthread([] {
      wait_until("NCCL's first kernel", [] { return activity(0).held > 0; });
      give_time_to_go_wrong();
      fake_cuda::resume(0, Work::kCollective);
    });
  };
  run({.nodes = 1, .adjust = slow_nccl},
      [](Rank& rank) { expect(activity(rank.rank).queued == 0, "no work"); });
}

TEST_CASE("NCCL does not spin for a rank that has not made the call", "[waits]") {
  run({1, 2}, [](Rank& rank) {
    CheckedCall call({.count = kCount}, rank);
    if (rank.rank == 0) ok(call.queue());
    rank.meet();
    if (rank.rank == 1) {
      give_time_to_go_wrong();
      expect(activity(0).collectives == 0, "no NCCL kernel");
      ok(call.queue());
    }
    finish(rank, call);
  });
}

TEST_CASE("no stream waits for the host before the copy that the host needs has run", "[waits]") {
  run({2, 1}, [](Rank& rank) {
    CheckedCall call({.count = kCount}, rank);
    fake_cuda::hold(rank.rank, Work::kToHost);
    ok(call.queue());
    give_time_to_go_wrong();
    expect(activity(rank.rank).value_waits == 0, "every order to be one that CUDA can see");
    fake_cuda::resume(rank.rank, Work::kToHost);
    finish(rank, call);
  });
}

TEST_CASE("cudaFree during a call, which holds the driver's lock until the GPU is idle, returns") {
  run({2, 2}, [](Rank& rank) {
    CheckedCall call({.count = kCount}, rank);
    Memory other = on_gpu(8);
    if (rank.rank == 3) wait_until("rank 0 to be in cudaFree", [] { return activity(0).frees > 0; });
    ok(call.queue());
    other.reset();
    finish(rank, call);
  });
}

TEST_CASE("destroying a communicator finishes its calls", "[waits]") {
  run({2, GENERATE(1, 2)}, [](Rank& rank) {
    CheckedCall call({.count = kCount}, rank);
    ok(call.queue());
    allsum_cuda_comm_destroy(std::exchange(rank.comm, nullptr));
    call.verify();
  });
}

TEST_CASE("time that the stream spends on the program's own work is no stall") {
  run({.nodes = 1, .gpus = 1, .timeout_seconds = 0.1}, [](Rank& rank) {
    CheckedCall call({.count = 5}, rank);
    fake_cuda::hold(0, Work::kOnDevice);
    ok(call.queue());
    expect(allsum_cuda_wait_for(rank.comm, 1, 2.3) == ALLSUM_IN_PROGRESS, "no timeout");
    fake_cuda::resume(0, Work::kOnDevice);
    finish(rank, call);
  });
}

}  // namespace allsum::test
