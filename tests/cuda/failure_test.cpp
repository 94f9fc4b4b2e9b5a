#include <algorithm>
#include <thread>

#include "tests/cuda/world.hpp"
#include "tests/support/catch.hpp"

namespace allsum::test {
namespace {

constexpr size_t kCount = 5003;

// The stream is released, and the call, the communicator and later calls all give the failure.
void expect_end(const Rank& rank, allsum_ticket call, allsum_status wanted, const std::string& words) {
  cudaStreamSynchronize(rank.streams[0]);
  if (allsum_cuda_last_ticket(rank.comm) >= call)
    expect_failure(allsum_cuda_wait(rank.comm, call), wanted, words);
  expect_failure(allsum_cuda_comm_error(rank.comm), wanted, words);
  expect_failure(
      allsum_cuda_allreduce(nullptr, nullptr, 0, ALLSUM_FLOAT32, ALLSUM_SUM, rank.comm, rank.streams[0]),
      wanted, words);
  expect(describe_failure(nullptr) == describe_failure(rank.comm), "the communicator to keep its failure");
}

}  // namespace

TEST_CASE("an abort, a fault on a GPU and an NCCL error each end the call on every rank") {
  const auto [nodes, gpus] = GENERATE(table<int, int>({{2, 2}, {2, 1}, {1, 2}}));
  const Shape shape{nodes, gpus};
  const auto check = [&](void (*inject)(Rank&), allsum_status status, const std::string& words) {
    run(shape, [&](Rank& rank) {
      run_checked_calls({{{.count = 3}}}, rank.comm, rank.streams);
      CheckedCall call({.count = kCount}, rank.comm);
      fail_midway(rank, call, inject);
      // Ranks 2 and 3 may hear of it through rank 0, which then gives up too.
      const std::string blamed = rank.rank == 0 ? "ranks [1]" : "rank ";
      expect_end(rank, 2, rank.rank == 1 ? status : ALLSUM_PEER_LOST, rank.rank == 1 ? words : blamed);
      ok(allsum_cuda_test(rank.comm, 1));
      expect(rank.counters().calls == 1, "one good call");
    });
  };
  check(abort_own, ALLSUM_ABORTED, "was aborted");
  check(fault_gpu, ALLSUM_SYSTEM_ERROR, "illegal memory access");
  if (gpus > 1) check(break_nccl, ALLSUM_SYSTEM_ERROR, "NCCL");
}

TEST_CASE("a CUDA call that fails in the queueing leaves no stream stuck and no wrong result good") {
  const std::string function = GENERATE("cuMemcpyAsync", "cuEventRecord", "cuStreamWaitEvent",
                                        "cuStreamWaitValue32", "cuStreamWriteValue32");
  const int nth = GENERATE(1, 2);
  // Without a wait the stages race, which the sanitizer would report.
#ifdef __SANITIZE_THREAD__
  if (function != "cuMemcpyAsync") return;
#endif
  run({2, 2}, [&](Rank& rank) {
    CheckedCall call({.count = 8}, rank.comm);
    if (rank.rank == 1) fake_cuda::fail_call(1, function, nth);
    const allsum_status queued = call.try_to_queue(rank.streams[0]);
    ok(cudaStreamSynchronize(rank.streams[0]));
    if (rank.rank == 1) expect_failure(queued, ALLSUM_SYSTEM_ERROR, "out of memory");
    if (allsum_cuda_comm_error(rank.comm) == ALLSUM_OK) call.verify();
  });
}

TEST_CASE("when the pool is lost, the result is marked and filled with NaN") {
  Reducer reducer;
  const auto alone = [&](Setup& setup) {
    setup.network.servers = reducer.address().c_str();
    setup.network.timeout_seconds = 2;
  };
  run({.nodes = 2, .gpus = 1, .adjust = alone}, [&](Rank& rank) {
    CheckedCall call({.count = kCount, .in_place = true}, rank.comm);
    if (rank.rank == 0) reducer.kill();
    rank.meet();
    call.queue(rank.streams[0]);
    ok(cudaStreamSynchronize(rank.streams[0]));
    const allsum_status status = allsum_cuda_comm_error(rank.comm);
    expect(status == ALLSUM_POOL_LOST || status == ALLSUM_TIMED_OUT, "a lost pool");
    expect_end(rank, 1, status, "call 1, all-reduce (float32, sum) of 5003 elements");
    if (status == ALLSUM_POOL_LOST) expect_end(rank, 1, status, "call 1, reducer " + reducer.address());
    expect(std::ranges::all_of(call.result(), [](std::byte byte) { return byte == std::byte{0xff}; }), "NaN");
  });
}

TEST_CASE("the loss of one reducer of two changes nothing") {
  Pool reducers(2);
  const std::string servers = reducers.servers();
  run({.adjust = [&](Setup& setup) { setup.network.servers = servers.c_str(); }}, [&](Rank& rank) {
    CheckedCall call({.count = 10 * kCount}, rank.comm);
    call.queue(rank.streams[0]);
    if (rank.rank == 0) reducers[0].kill();
    ok(allsum_cuda_wait(rank.comm, 1));
    ok(cudaStreamSynchronize(rank.streams[0]));
    call.verify();
  });
}

TEST_CASE("ranks that disagree on a call are told, even if their first slices agree", "[waits]") {
  constexpr size_t kTwoSlices = 2 * kSlice / sizeof(float);
  const auto [nodes, gpus] = GENERATE(table<int, int>({{2, 1}, {1, 2}}));
  const auto [odd_one, words] = GENERATE(table<CallSpec, std::string>({
      {{.count = 2 * kTwoSlices}, "1024 elements"},
      {{.count = 0}, " 0 elements"},
      {{.count = kTwoSlices, .op = Op::kMax}, "max"},
  }));
  const Shape shape{nodes, gpus};
  const CallSpec odd = odd_one;
  const std::string named = words;
  run(shape, [&](Rank& rank) {
    CheckedCall call(rank.rank == 1 ? odd : CallSpec{.count = kTwoSlices}, rank.comm);
    call.try_to_queue(rank.streams[0]);
    cudaStreamSynchronize(rank.streams[0]);
    // The rank that notices first may end the rail before the other has read the comparison.
    const bool only_told = allsum_cuda_comm_error(rank.comm) == ALLSUM_PEER_LOST && shape.nodes > 1;
    expect_end(rank, 1, only_told ? ALLSUM_PEER_LOST : ALLSUM_MISMATCH, only_told ? "rank" : named);
    if (!only_told) expect_end(rank, 1, ALLSUM_MISMATCH, "1], call 1, reducer none");
  });
}

TEST_CASE("a rank that never makes the call, or leaves, is named") {
  const bool leaves = GENERATE(false, true);
  const auto [nodes, gpus] = GENERATE(table<int, int>({{1, 2}, {2, 1}}));
  const auto impatient = [&](Setup& setup) { setup.network.timeout_seconds = leaves ? 60 : 2; };
  run({.nodes = nodes, .gpus = gpus, .adjust = impatient}, [&](Rank& rank) {
    if (rank.rank == 0) {
      CheckedCall call({.count = kCount}, rank.comm);
      call.try_to_queue(rank.streams[0]);
      expect_end(rank, 1, leaves ? ALLSUM_PEER_LOST : ALLSUM_TIMED_OUT,
                 leaves ? "ranks [1], call 0" : "ranks [1], call 1");
    } else if (leaves) {
      allsum_cuda_comm_destroy(std::exchange(rank.comm, nullptr));
    }
    rank.meet();
  });
}

TEST_CASE("a bad call is refused by name, and the communicator goes on") {
  run({2, 1}, [](Rank& rank) {
    const Memory memory = on_gpu(64);
    const Memory host = pinned(64);
    std::byte* gpu = memory.get();
    CUstream stream = rank.streams[0];
    const auto refused = [&](allsum_status status, const char* words) {
      expect_failure(status, ALLSUM_INVALID_ARGUMENT, words);
    };
    const auto sum = [&](const void* send, void* recv, size_t count, CUstream on) {
      return allsum_cuda_allreduce(send, recv, count, ALLSUM_FLOAT32, ALLSUM_SUM, rank.comm, on);
    };
    float pageable = 0;
    refused(sum(&pageable, gpu, 1, stream), "send buffer is not GPU memory");
    refused(sum(gpu, host.get(), 1, stream), "receive buffer is not GPU memory");
    refused(sum(nullptr, gpu, 1, stream), "null");
    refused(sum(gpu + 1, gpu + 8, 1, stream), "not aligned");
    refused(sum(gpu, gpu + 4, 2, stream), "overlap");
    refused(sum(gpu, gpu, SIZE_MAX, stream), "above the limit");
    refused(allsum_cuda_allreduce(gpu, gpu, 1, 12, ALLSUM_SUM, rank.comm, stream), "no element type 12");
    refused(allsum_cuda_allreduce(gpu, gpu, 1, ALLSUM_INT8, 5, rank.comm, stream), "operator 5");
    refused(allsum_cuda_allreduce(gpu, gpu, 1, ALLSUM_INT8, ALLSUM_SUM, nullptr, stream),
            "communicator is null");
    refused(allsum_cuda_broadcast(gpu, gpu, 1, ALLSUM_INT8, 2, rank.comm, stream), "root 2");
    refused(allsum_cuda_test(rank.comm, 1), "no call 1");

    cudaGraph_t graph = nullptr;
    ok(cudaStreamBeginCapture(stream, cudaStreamCaptureModeGlobal));
    refused(sum(gpu, gpu, 1, stream), "stream capture is not supported");
    ok(cudaStreamEndCapture(stream, &graph));

    CUstream foreign = nullptr;
    ok(cudaSetDevice(rank.rank + 2));
    ok(cudaStreamCreateWithFlags(&foreign, cudaStreamNonBlocking));
    refused(sum(gpu, gpu, 1, foreign), "not one of this communicator's GPU");
    ok(cudaStreamDestroy(foreign));
    ok(cudaSetDevice(rank.rank));

    run_checked_calls({{{.count = 5}}}, rank.comm, rank.streams);
  });
}

TEST_CASE("jobs that cannot work are refused by name on every rank") {
  const auto refused = [](const Shape& shape, allsum_status status, const std::string& words) {
    for (const std::string& said : creation_outcomes(shape))
      CHECK_THAT(said, Has(allsum_status_name(status) + std::string(", ranks")) && Has(words));
  };
  const auto on_rank_3 = [](void (*change)(Setup&)) {
    return Shape{.adjust = [=](Setup& setup) {
      if (setup.network.rank == 3) change(setup);
    }};
  };
  refused(
      on_rank_3([](Setup& setup) { setup.cuda.host_id = "node-0"; }), ALLSUM_MISMATCH,
      R"(equal numbers of GPUs, but host "node-0" (with rank 0) has 3 and host "node-1" (with rank 2) has 1)");
  refused(on_rank_3([](Setup& setup) { setup.cuda.slice_bytes /= 2; }), ALLSUM_MISMATCH, "ALLSUM_CUDA_SLICE");
  refused({.nodes = 1, .adjust = [](Setup& setup) { setup.cuda.device = 5; }}, ALLSUM_MISMATCH,
          "[0 1], call 0, reducer none: rank 0 and rank 1 use the same GPU");
  refused({.adjust = [](Setup& setup) { setup.network.servers = nullptr; }}, ALLSUM_INVALID_ARGUMENT,
          "on 2 nodes, and ALLSUM_SERVERS is not set");
  {
    const ScopedEnvironment one_id(Environment{{"NCCL_COMM_ID", "127.0.0.1:1"}});
    refused({2, 2}, ALLSUM_INVALID_ARGUMENT, "NCCL_COMM_ID");
    run({2, 1}, [](Rank&) {});
    run({1, 2}, [](Rank&) {});
  }

  const auto alone = [](void (*change)(Setup&)) { return Shape{.nodes = 1, .gpus = 1, .adjust = change}; };
  const auto invalid = [&](void (*change)(Setup&), const std::string& words) {
    refused(alone(change), ALLSUM_INVALID_ARGUMENT, words);
  };
  invalid([](Setup& setup) { setup.cuda.device = 99; }, "no GPU 99");
  invalid([](Setup& setup) { setup.cuda.pinned_bytes = 5000; }, "ALLSUM_CUDA_MEMORY");
  invalid([](Setup& setup) { setup.cuda.slice_bytes = 8; }, "ALLSUM_CUDA_SLICE");
  invalid([](Setup& setup) { setup.cuda.size = 0; }, "ALLSUM_CUDA_OPTIONS_INIT");
  invalid([](Setup& setup) { setup.network.rank = -1; }, "RANK");
  invalid([](Setup& setup) { setup.network.rank = 1; }, "rank 1 is not in a world of 1");
  invalid([](Setup& setup) { setup.network.rank_labels = &setup.network.rank; }, "rank_labels");
  refused(alone([](Setup& setup) {
            setup.network = {sizeof(allsum_options), 0, 2, nullptr, setup.network.job, nullptr, nullptr, 0.1};
          }),
          ALLSUM_TIMED_OUT,
          "[1], call 0, reducer none: rank 1 did not join within 0.1 s. ALLSUM_SERVERS is not set");
  const ScopedEnvironment bad(Environment{{"ALLSUM_CUDA_MEMORY", "lots"}});
  invalid([](Setup& setup) { setup.cuda.pinned_bytes = 0; }, "ALLSUM_CUDA_MEMORY");
}

TEST_CASE("a rail's failure names the user's ranks, and leaves the job's name as it is") {
  // Rank 4, which is rank 2 of rail 0, spoils its own options after the bootstrap and so never joins the
  // rail.
  std::string wire = "bf16";
  const auto spoil = [&](int gpu, const std::string& function) {
    if (gpu == 4 && function == "cuMemHostAlloc") wire[0] = '?';
  };
  const auto adjust = [&](Setup& setup) {
    setup.network.job = "rank 1 of mine";
    setup.network.join_timeout_seconds = 10;
    setup.network.wire = setup.network.rank == 4 ? wire.c_str() : "bf16";
  };
  CHECK_THAT(creation_outcomes({.nodes = 3, .behaviour = {.on_call = spoil}, .adjust = adjust})[0],
             Has("timed out, ranks [4], call 0, reducer none: job \"rank 1 of mine/") &&
                 Has("rank 4 did not join (rank 0 and rank 2 did)"));
}

TEST_CASE("ranks that keep arriving may take longer in all than the limit on joining") {
  const auto one_by_one = [](Setup& setup) {
    setup.network.servers = nullptr;
    setup.network.join_timeout_seconds = 3;
    std::this_thread::sleep_for(setup.network.rank * std::chrono::milliseconds(700));
  };
  run({.nodes = 1, .gpus = 7, .adjust = one_by_one},
      [](Rank& rank) { run_checked_calls({{{.count = 5}}}, rank.comm, rank.streams); });
}

TEST_CASE("a rank that cannot set up its GPU does not leave the others waiting") {
  const bool has_pool = GENERATE(true, false);
  const auto short_of_memory = [&](Setup& setup) {
    if (setup.network.rank == 1) fake_cuda::fail_call(1, "cuMemHostAlloc", 1);
    if (!has_pool) setup.network.servers = nullptr;
  };
  const auto said = creation_outcomes({.nodes = 1, .adjust = short_of_memory});
  CHECK_THAT(said[0], Has("peer lost, ranks [1]") && Has("rank 1"));
  CHECK_THAT(said[1], Has("system error, ranks []") && Has("pinned memory"));
}

}  // namespace allsum::test
