#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <thread>

#include "common/base/text.hpp"
#include "tests/cuda/world.hpp"
#include "tests/support/catch.hpp"

namespace allsum::test {
namespace {

// The stream is released, and the call, the communicator and later calls all give the failure.
void expect_end(const Rank& rank, allsum_ticket call, allsum_status wanted, const std::string& words) {
  cudaStreamSynchronize(rank.streams[0]);
  if (allsum_cuda_last_ticket(rank.comm) >= call)
    expect_failure(allsum_cuda_wait(rank.comm, call), wanted, words);
  expect_failure(allsum_cuda_comm_error(rank.comm), wanted, words);
  expect_failure(rank.sum(nullptr, nullptr, 0), wanted, words);
  expect(describe_failure(nullptr) == describe_failure(rank.comm), "the communicator to keep its failure");
}

// Runs a job in a child process, which it may end. Gives what the child wrote to stderr, and its exit status.
std::string run_in_child(const Shape& shape, const std::function<void(Rank&)>& body) {
  const int said = memfd_create("stderr", 0);  // not a net::Fd, which a forked child closes
  const pid_t child = fork();
  if (child == 0) {
    dup2(said, STDERR_FILENO);
    try {
      run(shape, body);
    } catch (...) {
      std::_Exit(2);
    }
    std::_Exit(0);
  }
  int status = 0;
  REQUIRE(waitpid(child, &status, 0) == child);
  const net::Fd file(said);
  return cat(read_file(cat("/proc/self/fd/", said)), "status ", WIFEXITED(status) ? WEXITSTATUS(status) : -1);
}

}  // namespace

TEST_CASE("an abort, a fault on a GPU and an NCCL error each end the call on every rank") {
  const Shape shape = GENERATE(Shape{2, 2}, Shape{2, 1}, Shape{1, 2});
  const auto check = [&](void (*inject)(Rank&), allsum_status status, const std::string& words) {
    run(shape, [&](Rank& rank) {
      rank.check_calls({{.count = 3}});
      CheckedCall call({.count = kCount}, rank);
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
  if (shape.gpus > 1) check(break_nccl, ALLSUM_SYSTEM_ERROR, "NCCL");
}

TEST_CASE("a failure ends the process before the stream goes on, if the program asked for that") {
  const Shape shape = GENERATE(Shape{2, 2}, Shape{2, 1}, Shape{1, 2});
  // Only the rank `guarded` asks to end the process.
  const auto output = [&](int guarded, void (*inject)(Rank&)) {
    return run_in_child(shape, [&](Rank& rank) {
      allsum_cuda_comm_set_exit_on_failure(rank.comm, rank.rank == guarded);
      CheckedCall call({.count = 5003}, rank);
      fail_midway(rank, call, inject);
      if (cudaStreamSynchronize(rank.streams[0]) != cudaSuccess || rank.rank != guarded) return;
      // On one node NCCL may finish the call well before rank 0 has looked at its neighbour.
      if (shape.nodes == 1 && guarded == 0) return call.verify();
      std::fputs("the stream went on\n", stderr);
    });
  };
  const auto check_ended = [&](int guarded, void (*inject)(Rank&), const std::string& cause) {
    CHECK_THAT(output(guarded, inject), Has("ending the process of rank " + std::to_string(guarded)) &&
                                            Has(cause) && Has("status 1") && !Has("went on"));
  };
  check_ended(0, abort_own, "rank 1");
  check_ended(1, fault_gpu, "illegal memory");
  if (shape.gpus > 1) check_ended(1, break_nccl, "NCCL");
  CHECK_THAT(output(1, abort_own), Has("the stream went on") && Has("status 0"));
}

TEST_CASE("the next generation ends the process on a failure if the last one would have") {
  const std::string said = run_in_child({3, 1}, [](Rank& rank) {
    allsum_cuda_comm_set_exit_on_failure(rank.comm, rank.gpu == 0);
    if (rank.gpu == 2) return ok(allsum_cuda_comm_leave(rank.comm));
    ok(rank.regroup());
    CheckedCall call({.count = 3}, rank);
    if (rank.gpu == 0) call.queue();
    if (rank.gpu == 1) abort_own(rank);
    cudaStreamSynchronize(rank.streams[0]);
  });
  CHECK_THAT(said, Has("ending the process of rank 0") && Has("status 1"));
}

TEST_CASE("a failure with no call unfinished leaves the process alone") {
  const std::string said = run_in_child({1, 2}, [](Rank& rank) {
    allsum_cuda_comm_set_exit_on_failure(rank.comm, 1);
    rank.check_calls({{.count = 3}});
    rank.meet();
    if (rank.rank == 1) abort_own(rank);
    rank.meet();
    expect_failure(rank.sum(nullptr, nullptr, 0), rank.rank == 1 ? ALLSUM_ABORTED : ALLSUM_PEER_LOST,
                   "aborted");
  });
  CHECK(said == "status 0");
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
    CheckedCall call({.count = 8}, rank);
    if (rank.rank == 1) fake_cuda::fail_call(1, function, nth);
    const allsum_status queued = call.queue();
    ok(cudaStreamSynchronize(rank.streams[0]));
    if (rank.rank == 1) expect_failure(queued, ALLSUM_SYSTEM_ERROR, "out of memory");
    if (allsum_cuda_comm_error(rank.comm) == ALLSUM_OK) call.verify();
  });
}

TEST_CASE("when the pool is lost, the result is marked and filled with NaN") {
  Reducer reducer;
  run({.nodes = 2, .gpus = 1, .servers = reducer.address(), .timeout_seconds = 2}, [&](Rank& rank) {
    CheckedCall call({.count = kCount, .in_place = true}, rank);
    if (rank.rank == 0) reducer.kill();
    rank.meet();
    ok(call.queue());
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
  run({.servers = reducers.servers()}, [&](Rank& rank) {
    CheckedCall call({.count = 10 * kCount}, rank);
    ok(call.queue());
    if (rank.rank == 0) reducers[0].kill();
    ok(allsum_cuda_wait(rank.comm, 1));
    call.verify();
  });
}

TEST_CASE("ranks that disagree on a call are told, even if their first slices agree", "[waits]") {
  constexpr size_t kTwoSlices = 2 * kSlice / sizeof(float);
  const Shape shape = GENERATE(Shape{2, 1}, Shape{1, 2});
  const auto [odd_one, words] = GENERATE(table<CallSpec, std::string>({
      {{.count = 2 * kTwoSlices}, "1024 elements"},
      {{.count = 0}, " 0 elements"},
      {{.count = kTwoSlices, .op = Op::kMax}, "max"},
  }));
  const CallSpec odd = odd_one;
  const std::string named = words;
  run(shape, [&](Rank& rank) {
    CheckedCall call(rank.rank == 1 ? odd : CallSpec{.count = kTwoSlices}, rank);
    call.queue();
    cudaStreamSynchronize(rank.streams[0]);
    // The rank that notices first may end the rail before the other has read the comparison.
    const bool only_told = allsum_cuda_comm_error(rank.comm) == ALLSUM_PEER_LOST && shape.nodes > 1;
    expect_end(rank, 1, only_told ? ALLSUM_PEER_LOST : ALLSUM_MISMATCH,
               only_told ? cat("ranks [", 1 - rank.rank, "]") : named);
    if (!only_told) expect_end(rank, 1, ALLSUM_MISMATCH, "1], call 1, reducer none");
  });
}

TEST_CASE("a rank that never makes the call, or leaves, is named") {
  const bool leaves = GENERATE(false, true);
  const auto [nodes, gpus] = GENERATE(table<int, int>({{1, 2}, {2, 1}}));
  run({.nodes = nodes, .gpus = gpus, .timeout_seconds = leaves ? 60.0 : 2.0}, [&](Rank& rank) {
    if (rank.rank == 0) {
      CheckedCall call({.count = kCount}, rank);
      call.queue();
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
    float pageable = 0;
    refused(rank.sum(&pageable, gpu, 1), "send buffer is not GPU memory");
    refused(rank.sum(gpu, host.get(), 1), "receive buffer is not GPU memory");
    refused(rank.sum(nullptr, gpu, 1), "null");
    refused(rank.sum(gpu + 1, gpu + 8, 1), "not aligned");
    refused(rank.sum(gpu, gpu + 4, 2), "overlap");
    refused(rank.sum(gpu, gpu, SIZE_MAX), "above the limit");
    refused(allsum_cuda_allreduce(gpu, gpu, 1, 12, ALLSUM_SUM, rank.comm, stream), "no element type 12");
    refused(allsum_cuda_allreduce(gpu, gpu, 1, ALLSUM_INT8, 5, rank.comm, stream), "5 is no allsum_op");
    refused(allsum_cuda_allreduce(gpu, gpu, 1, ALLSUM_INT8, ALLSUM_SUM, nullptr, stream),
            "communicator is null");
    refused(allsum_cuda_broadcast(gpu, gpu, 1, ALLSUM_INT8, 2, rank.comm, stream), "root 2");
    refused(allsum_cuda_test(rank.comm, 1), "no call 1");

    cudaGraph_t graph = nullptr;
    ok(cudaStreamBeginCapture(stream, cudaStreamCaptureModeGlobal));
    refused(rank.sum(gpu, gpu, 1), "stream capture is not supported");
    ok(cudaStreamEndCapture(stream, &graph));

    refused(allsum_cuda_allreduce(gpu, gpu, 1, ALLSUM_INT8, ALLSUM_SUM, rank.comm,
                                  GpuRank(rank.rank + 2).streams[0]),
            "not one of this communicator's GPU");
    ok(cudaSetDevice(rank.rank));

    rank.check_calls({{.count = 5}});
  });
}

TEST_CASE("one hardware queue is warned of once, and only where the reducers are used") {
  const auto said = [](const char* queues, int nodes) {
    const ScopedEnvironment variable(Environment{{"CUDA_DEVICE_MAX_CONNECTIONS", queues}});
    return run_in_child({.nodes = nodes, .gpus = 2}, [](Rank& rank) { rank.check_calls({{.count = 3}}); });
  };
  const std::string warned = said("1", 2);
  CHECK(warned.starts_with("allsum: warning: CUDA_DEVICE_MAX_CONNECTIONS is 1"));
  CHECK(warned.substr(warned.find('\n') + 1) == "status 0");
  CHECK(said("1", 1) == "status 0");
  CHECK(said("16", 2) == "status 0");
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
  // Without a pool, only rank 0 sees the other's world size.
  const auto larger_world = [](Setup& setup) { setup.network.world_size += setup.network.rank; };
  CHECK_THAT(creation_outcomes({.nodes = 1, .servers = "", .adjust = larger_world})[0],
             Has("mismatch, ranks [0 1]") && Has("rank 1 has a world size of 3"));
  refused({.servers = ""}, ALLSUM_INVALID_ARGUMENT, "on 2 nodes, and ALLSUM_SERVERS is not set");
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
  // Rank 4, which is rank 2 of rail 0, spoils its options after the bootstrap, so it never joins the rail.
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
    setup.network.join_timeout_seconds = 3;
    std::this_thread::sleep_for(setup.network.rank * std::chrono::milliseconds(700));
  };
  run({.nodes = 1, .gpus = 7, .servers = "", .adjust = one_by_one},
      [](Rank& rank) { rank.check_calls({{.count = 5}}); });
}

TEST_CASE("a rank that cannot set up its GPU does not leave the others waiting") {
  const std::string servers = GENERATE(true, false) ? pool().servers() : "";
  const auto short_of_memory = [&](Setup& setup) {
    if (setup.network.rank == 1) fake_cuda::fail_call(1, "cuMemHostAlloc", 1);
  };
  const auto said = creation_outcomes({.nodes = 1, .servers = servers, .adjust = short_of_memory});
  CHECK_THAT(said[0], Has("peer lost, ranks [1]") && Has("rank 1"));
  CHECK_THAT(said[1], Has("system error, ranks []") && Has("pinned memory"));
}

}  // namespace allsum::test
