#include <nccl.h>

#include <thread>

#include "tests/cuda/world.hpp"
#include "tests/support/catch.hpp"

namespace allsum::test {
namespace {

void check_allreduce(Rank& rank) {
  rank.check_calls(allreduce_specs(kSlice, kSlots, rank.counters().gpus_per_node));
}

void check_other_collectives(Rank& rank) {
  rank.check_calls(other_collective_specs(kSlice, rank.world_size));
}

void check_one_call(Rank& rank) { rank.check_calls({{.count = 5001}}); }

void leave_sizes_unset(Setup& setup) { setup.cuda.slice_bytes = setup.cuda.pinned_bytes = 0; }

}  // namespace

TEST_CASE("all-reduce is exact, with many calls in flight on two streams", "[waits]") {
  const int gpus = GENERATE(2, 1, 4);
  const int nodes = GENERATE(2, 1, 3);
  run({nodes, gpus, {.seed = static_cast<uint64_t>(nodes * 10 + gpus)}}, [&](Rank& rank) {
    check_allreduce(rank);
    const allsum_cuda_counters counters = rank.counters();
    expect(counters.nodes == nodes && counters.gpus_per_node == gpus, "the job's shape");
    expect(counters.calls == 15 && allsum_cuda_last_ticket(rank.comm) == 15, "15 calls");
    expect((fake_cuda::activity(rank.rank).nccl_calls == 0) == (gpus == 1), "NCCL only among several GPUs");
    expect((allsum_cuda_comm_network(rank.comm) == nullptr) == (nodes == 1),
           "reducers only among several nodes");
  });
}

TEST_CASE("the other collectives are exact") {
  const auto [nodes, gpus] = GENERATE(table<int, int>({{2, 2}, {1, 1}, {1, 4}, {3, 1}, {2, 4}}));
  run({nodes, gpus}, check_other_collectives);
}

TEST_CASE("a narrow wire's groups follow the call, whatever its shards and slices") {
  const auto [nodes, gpus] = GENERATE(table<int, int>({{2, 2}, {3, 1}, {2, 4}, {1, 2}}));
  run({nodes, gpus}, [](Rank& rank) { rank.check_calls(narrow_wire_specs(kSlice, rank.world_size)); });
}

TEST_CASE("ALLSUM_WIRE applies by the size of the whole call, and ranks must agree on a call's wire") {
  using proto::Wire;
  run({.adjust = [](Setup& setup) { setup.network.wire = "int8"; }}, [](Rank& rank) {
    rank.check_calls({{.count = 16'383},
                      {.count = 16'385, .wire = Wire::kInt8},
                      {.count = 16'385, .op = Op::kMax},
                      {.count = 16'385, .names_wire = true}});
    CheckedCall refused({.count = 5, .op = Op::kMax, .wire = Wire::kInt8, .names_wire = true}, rank);
    expect(refused.queue() == ALLSUM_INVALID_ARGUMENT, "no maximum on the int8 wire");
    CheckedCall call({.count = 5, .wire = rank.rank == 1 ? Wire::kInt8 : Wire::kExact, .names_wire = true},
                     rank);
    call.queue();
    ok(cudaStreamSynchronize(rank.streams[0]));
    const allsum_status status = allsum_cuda_comm_error(rank.comm);
    if (rank.rank < 2) expect_failure(status, ALLSUM_MISMATCH, "sent as int8");
  });
}

TEST_CASE("ranks need not be numbered node by node") {
  run({.nodes = 3, .gpus = 2, .interleaved = true}, [](Rank& rank) {
    check_one_call(rank);
    check_other_collectives(rank);
  });
}

TEST_CASE("every type and operator works") {
  std::vector<CallSpec> specs;
  for (size_t type = 0; type < proto::kDtypeNames.size(); ++type) {
    for (size_t op = 0; op < proto::kOpNames.size(); ++op) {
      const CallSpec spec{.count = 301, .dtype = static_cast<Dtype>(type), .op = static_cast<Op>(op)};
      // A node's sum of these inputs does not fit fp8's few digits.
      const bool rounds = spec.dtype == Dtype::kFloat8E5M2 && (spec.op == Op::kSum || spec.op == Op::kAvg);
      if (!rounds) specs.push_back(spec);
    }
  }
  run({2, 2}, [&](Rank& rank) { rank.check_calls(specs); });
}

TEST_CASE("calls finish when all streams share one short hardware queue") {
  const auto [nodes, gpus] = GENERATE(table<int, int>({{2, 1}, {2, 2}, {1, 2}}));
  run({nodes, gpus, {.one_queue = true}}, [](Rank& rank) {
    check_allreduce(rank);
    check_other_collectives(rank);
  });
}

TEST_CASE("the default stream works, from a thread that has no current GPU") {
  run({2, 2}, [](Rank& rank) {
    const Memory buffer = on_gpu(sizeof(int));
    int value = rank.rank + 1;
    ok(cudaMemcpyAsync(buffer.get(), &value, sizeof value, cudaMemcpyHostToDevice, nullptr));
    allsum_status status{};
    CUcontext left = nullptr;
    std::jthread([&] {
      status = allsum_cuda_allreduce(buffer.get(), buffer.get(), 1, ncclInt32, ncclSum, rank.comm, nullptr);
      cuCtxGetCurrent(&left);
    }).join();
    ok(status);
    ok(cudaMemcpyAsync(&value, buffer.get(), sizeof value, cudaMemcpyDeviceToHost, nullptr));
    expect(value == 10 && !left, "the sum, and the thread left as it was");
  });
}

TEST_CASE("a call inside the program's own NCCL group is right") {
  run({2, 2}, [](Rank& rank) {
    CheckedCall call({.count = 5001}, rank);
    ncclGroupStart();
    ok(call.queue());
    ncclGroupEnd();
    call.verify();
  });
}

TEST_CASE("the program's NCCL communicator is taken, and outlives ours", "[waits]") {
  const bool whole_world = GENERATE(true, false);
  const int blocking = GENERATE(0, 1);
  std::array<ncclUniqueId, 2> ids{};
  for (ncclUniqueId& id : ids) ncclGetUniqueId(&id);
  std::array<ncclComm_t, 4> users{};
  const auto give = [&](Setup& setup) {
    const int rank = setup.network.rank;
    ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
    config.blocking = blocking;
    ncclCommInitRankConfig(&users[rank], whole_world ? 4 : 2, ids[whole_world ? 0 : rank / 2],
                           whole_world ? rank : rank % 2, &config);
    wait_until("NCCL", [&] {
      ncclResult_t state = ncclInProgress;
      ncclCommGetAsyncError(users[rank], &state);
      return state == ncclSuccess;
    });
    setup.cuda.nccl = users[rank];
    if (whole_world) setup.network.rank = -1, setup.network.world_size = 0;
  };
  run({.adjust = give}, [&](Rank& rank) {
    check_one_call(rank);
    rank.meet();
    if (rank.gpu >= 2) {  // a later generation does without it
      ok(rank.shrink());
      check_one_call(rank);
    } else {
      allsum_cuda_comm_abort(rank.comm);
    }
    rank.meet();
    allsum_cuda_comm_destroy(std::exchange(rank.comm, nullptr));
    expect(fake_cuda::activity(rank.gpu).objects == 3, "two streams and the program's communicator");
    ncclCommDestroy(users[rank.gpu]);
  });
}

TEST_CASE("the reducers see S bytes a node, whatever its number of GPUs") {
  const auto chunks = test::fixed_chunks();
  constexpr size_t kLongCount = 50'001;
  const int gpus = GENERATE(1, 2, 4);
  const int nodes = GENERATE(1, 3);
  const auto traffic = [] {
    return std::array{pool().metric("allsum_received_bytes_total"), pool().metric("allsum_sent_bytes_total")};
  };
  // Each GPU also compares the call with the other nodes, in 32 bytes.
  const double wanted =
      nodes == 1 ? 0 : static_cast<double>(nodes * (kLongCount * sizeof(float) + 32 * gpus));
  const auto larger_slices = [](Setup& setup) {
    setup.cuda.slice_bytes *= 16;
    setup.cuda.pinned_bytes *= 16;
  };
  run({.nodes = nodes, .gpus = gpus, .adjust = larger_slices}, [&](Rank& rank) {
    // A job on one node closes its world. Any other keeps that beside its rails, and it carries nothing more.
    const int jobs = nodes == 1 ? 0 : gpus + 1;
    if (rank.rank == 0) wait_until("the jobs", [&] { return pool().metric("allsum_jobs") == 2 * jobs; });
    const auto before = rank.rank == 0 ? traffic() : std::array{0.0, 0.0};
    rank.meet();
    rank.check_calls({{.count = kLongCount}});
    const allsum_cuda_counters counters = rank.counters();
    // The odd element, which does not divide among the GPUs, goes through local rank 0.
    const size_t shard = nodes == 1 ? 0 : (kLongCount - 1) / gpus + (rank.rank % gpus == 0 ? 1 : 0);
    expect(counters.bytes_to_host == shard * sizeof(float), "a shard to the host");
    expect(counters.bytes_from_host == shard * sizeof(float), "a shard from the host");
    expect((counters.nccl_calls == 0) == (gpus == 1), "NCCL's calls to be counted");
    rank.meet();
    if (rank.rank != 0) return;
    wait_until("the counters", [&] { return traffic()[1] - before[1] >= wanted; }, Seconds(10));
    for (const size_t way : {0, 1}) {
      const double carried = traffic()[way] - before[way];
      expect(carried >= wanted && carried <= wanted * 1.01,
             std::to_string(wanted) + " bytes, not " + std::to_string(carried));
    }
  });
}

TEST_CASE("pinned memory is fixed, and within its bound by default") {
  run({.nodes = 2, .gpus = 1, .adjust = leave_sizes_unset}, [](Rank& rank) {
    const size_t at_first = fake_cuda::activity(rank.rank).pinned_bytes;
    expect(at_first == rank.counters().pinned_bytes && at_first <= size_t{64} << 20, "at most 64 MiB");
    check_one_call(rank);
    expect(fake_cuda::activity(rank.rank).pinned_bytes == at_first, "no more after a call");
  });
}

TEST_CASE("variables size the slices where the options do not") {
  const ScopedEnvironment sizes(Environment{{"ALLSUM_CUDA_MEMORY", "8K"}, {"ALLSUM_CUDA_SLICE", "1300"}});
  run({.nodes = 2, .gpus = 1, .adjust = leave_sizes_unset}, [](Rank& rank) {
    expect(rank.counters().pinned_bytes == 4096 + 3 * 1280, "three slices, rounded down");
    check_one_call(rank);
  });
}

TEST_CASE("one node needs no pool") {
  run({.nodes = 1, .gpus = GENERATE(1, 4), .servers = ""}, check_one_call);
}

}  // namespace allsum::test
