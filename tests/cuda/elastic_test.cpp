// Nodes that go and come. Here a lost rank aborts; in tests/gpu/check-cuda.sh its process ends.
#include <atomic>
#include <thread>

#include "common/base/text.hpp"
#include "tests/cuda/world.hpp"
#include "tests/faults/relay.hpp"
#include "tests/support/catch.hpp"

namespace allsum::test {
namespace {

using fake_cuda::Work;

constexpr size_t kOneSlice = 2 * kSlice / sizeof(float);  // on nodes of two GPUs

// Also checks that the generation sums.
void expect_generation(const Rank& rank, int number, int world_size, const std::string& change) {
  expect(rank.rank == number && rank.world_size == world_size,
         cat("rank ", number, " of ", world_size, ", not ", rank.rank, " of ", rank.world_size));
  expect(rank.change() == change, cat(change, ", not ", rank.change()));
  rank.check_calls({{.count = 701}, {.count = 5, .kind = Kind::kAllGather}});
}

void expect_given_up(allsum_status status) { expect_failure(status, ALLSUM_PEER_LOST, "given"); }

void expect_lost_call(const Rank& rank) {
  CheckedCall call({.count = kCount}, rank);
  call.queue();
  ok(cudaStreamSynchronize(rank.streams[0]));
  expect_failure(allsum_cuda_comm_error(rank.comm), ALLSUM_PEER_LOST, "rank");
}

void regroup_until_changed(Rank& rank) {
  for (const std::string before = rank.change(); rank.change() == before;) ok(rank.regroup());
}

void wait_until_held(int gpu) {
  wait_until("the stage to be reached", [=] { return fake_cuda::activity(gpu).held > 0; });
}

}  // namespace

TEST_CASE("the other nodes go on without one that loses a rank in mid-call") {
  const auto [shape, gone] = GENERATE(table<Shape, std::string>({
      {{3, 2}, "0 1"},
      {{2, 2}, "0 1"},
      {{3, 1}, "1"},
      {{.nodes = 3, .gpus = 2, .interleaved = true}, "1 4"},
      {{1, 2}, "0 1"},
  }));
  const std::string lost = gone;
  const int survivors = (shape.nodes - 1) * shape.gpus;
  run(shape, [&](Rank& rank) {
    rank.check_calls({{.count = 3}});
    CheckedCall call({.count = kCount}, rank);
    fail_midway(rank, call, abort_own);
    if (rank.gpu == 1) return expect_failure(rank.shrink(), ALLSUM_ABORTED, "aborted");
    expect_failure(allsum_cuda_wait(rank.comm, 2), ALLSUM_PEER_LOST, "rank");
    const auto is_lost = [&](int gpu) { return lost.find(cat(gpu)) != std::string::npos; };
    if (is_lost(rank.gpu)) return expect_given_up(rank.shrink());

    allsum_cuda_comm* next = nullptr;
    ok(allsum_cuda_comm_shrink(rank.comm, &next));
    expect_failure(rank.shrink(), ALLSUM_PEER_LOST, "rank");  // never a second successor
    rank.adopt(ALLSUM_OK, next);
    int place = 0;
    for (int gpu = 0; gpu < rank.gpu; ++gpu) place += is_lost(gpu) ? 0 : 1;
    expect_generation(rank, place, survivors, cat("generation 1, gone [", lost, "], joined 0, last call 1"));
  });
}

TEST_CASE("regrouping gives the failure of a call that nobody has asked about") {
  run({2, 1}, [](Rank& rank) {
    rank.check_calls({{.count = 3}});
    CheckedCall call({.count = kCount}, rank);
    fail_midway(rank, call, abort_own);
    if (rank.gpu == 1) return;
    expect_failure(rank.regroup(), ALLSUM_PEER_LOST, "rank 1");
    ok(rank.shrink());
    expect_generation(rank, 0, 1, "generation 1, gone [1], joined 0, last call 1");
  });
}

TEST_CASE("an all-reduce that one node finished finishes on a node that lacked one rail's answers") {
  const auto chunks = fixed_chunks();
  Reducer reducer;
  Relay relay(reducer.address());
  const std::string relayed = relay.address();
  const auto behind_relay = [&](Setup& setup) {
    if (setup.network.rank == 5) setup.network.servers = relayed.c_str();
  };
  run({.nodes = 3, .servers = reducer.address(), .adjust = behind_relay}, [&](Rank& rank) {
    if (rank.gpu == 5) relay.hold_answers(2);  // its rank on the rail
    CheckedCall first({.count = kSlots * kOneSlice}, rank);
    ok(first.queue());
    if (rank.gpu < 4) ok(allsum_cuda_wait(rank.comm, 1));
    rank.meet();
    if (rank.gpu >= 4) expect(allsum_cuda_test(rank.comm, 1) == ALLSUM_IN_PROGRESS, "the answers to be held");
    rank.meet();
    if (rank.gpu == 0) abort_own(rank);
    if (rank.gpu < 2) return;
    expect_lost_call(rank);
    ok(allsum_cuda_test(rank.comm, 1));
    first.verify();
    ok(rank.shrink());
    expect_generation(rank, rank.gpu - 2, 4, "generation 1, gone [0 1], joined 0, last call 1");
  });
}

TEST_CASE("a lost node does not spoil the call that a slower neighbour is finishing", "[waits]") {
  run({2, 2}, [](Rank& rank) {
    CheckedCall first({.count = kOneSlice}, rank);
    // A broadcast reaches the rail with no help from the neighbour's GPU.
    CheckedCall second({.count = 3, .kind = Kind::kBroadcast}, rank);
    if (rank.gpu == 3) fake_cuda::hold(3, Work::kToHost);
    ok(first.queue());
    if (rank.gpu == 3) {
      wait_until_held(3);
      fake_cuda::hold(3, Work::kFromHost);
      fake_cuda::resume(3, Work::kToHost);
    }
    if (rank.gpu < 2) ok(allsum_cuda_wait(rank.comm, 1));
    rank.meet();
    if (rank.gpu == 3) {
      fake_cuda::hold(3, Work::kValueWrite);  // the only one left says that the call has finished
      fake_cuda::resume(3, Work::kFromHost);
    }
    if (rank.gpu == 2) ok(allsum_cuda_wait(rank.comm, 1));
    rank.meet();
    if (rank.gpu < 2) return abort_own(rank);
    second.queue();
    if (rank.gpu == 3) {
      give_time_to_go_wrong();
      fake_cuda::resume(3, Work::kValueWrite);
    }
    ok(allsum_cuda_wait(rank.comm, 1));
    first.verify();
    expect_failure(allsum_cuda_wait(rank.comm, 2), ALLSUM_PEER_LOST, "rank");
  });
}

TEST_CASE("a second node may go at any step of the shrink") {
  const std::string step = GENERATE("before", "silently", "allocation", "NCCL", "warm-up");
  run({3, 2}, [&](Rank& rank) {
    if (rank.gpu == 0) abort_own(rank);
    if (rank.gpu < 2) return;
    expect_lost_call(rank);
    if (rank.gpu > 3) {
      ok(rank.shrink());
      return expect_generation(rank, rank.gpu - 4, 2, "generation 1, gone [0 1 2 3], joined 0, last call 0");
    }
    if (rank.gpu == 2) return expect_failure(rank.shrink(), ALLSUM_PEER_LOST, "rank");

    if (step == "silently") return;
    if (step == "before") abort_own(rank);
    if (step == "allocation") fake_cuda::fail_call(3, "cuMemHostAlloc", 1);
    if (step == "NCCL") break_nccl(rank);
    std::jthread aborting;
    if (step == "warm-up") {
      fake_cuda::hold(3, Work::kCollective);
      aborting = std::jthread([comm = rank.comm] {
        wait_until_held(3);
        allsum_cuda_comm_abort(comm);
        fake_cuda::resume(3, Work::kCollective);
      });
    }
    const allsum_status status = rank.shrink();
    expect(status == (step == "before" || step == "warm-up" ? ALLSUM_ABORTED : ALLSUM_SYSTEM_ERROR),
           cat("its own failure, not ", describe_failure(nullptr)));
  });
}

TEST_CASE("excluding a rank that hangs drops its node, whoever does it") {
  const int by = GENERATE(0, 2, 5);
  run({3, 2}, [&](Rank& rank) {
    rank.check_calls({{.count = 3}});
    CheckedCall call({.count = kCount}, rank);
    constexpr int kHung = 3;
    if (rank.gpu != kHung) ok(call.queue());
    rank.meet();
    if (rank.gpu == by) ok(allsum_cuda_comm_exclude(rank.comm, &kHung, 1));
    if (rank.gpu / 2 != 1) {
      ok(cudaStreamSynchronize(rank.streams[0]));
      expect_failure(allsum_cuda_comm_error(rank.comm), ALLSUM_PEER_LOST, "rank");
      ok(rank.shrink());
      expect_generation(rank, rank.gpu % 4 + rank.gpu / 4 * 2, 4,
                        "generation 1, gone [2 3], joined 0, last call 1");
    }
    rank.meet();
    if (rank.gpu == kHung) call.queue();
    if (rank.gpu / 2 == 1) expect_given_up(rank.shrink());
  });
}

TEST_CASE("a node leaves with no failed call, even if only one of its ranks says so") {
  run({3, 2}, [](Rank& rank) {
    CheckedCall call({.count = kCount}, rank);
    ok(call.queue());
    if (rank.gpu < 2) {
      ok(allsum_cuda_comm_leave(rank.comm));
      expect_failure(rank.sum(nullptr, nullptr, 0), ALLSUM_ABORTED, "has left the job");
      return call.verify();
    }
    allsum_cuda_comm* next = nullptr;
    ok(allsum_cuda_comm_regroup(rank.comm, &next));
    ok(allsum_cuda_test(rank.comm, 1));
    call.verify();
    expect_failure(rank.sum(nullptr, nullptr, 0), ALLSUM_ABORTED, "a later generation");
    rank.adopt(ALLSUM_OK, next);
    expect_generation(rank, rank.gpu - 2, 4, "generation 1, gone [0 1], joined 0, last call 1");

    if (rank.gpu == 5) return ok(allsum_cuda_comm_leave(rank.comm));
    if (rank.gpu == 4) return expect_given_up(rank.regroup());
    ok(rank.regroup());
    expect_generation(rank, rank.gpu - 2, 2, "generation 2, gone [2 3], joined 0, last call 2");
  });
}

TEST_CASE("regrouping with no change keeps the communicator and its call numbers") {
  run(GENERATE(Shape{2, 2}, Shape{1, 2}, Shape{1, 1}, Shape{.nodes = 1, .servers = ""}), [](Rank& rank) {
    for (int round = 0; round < 2; ++round) {
      ok(rank.regroup());
      rank.check_calls({{.count = 701}});
    }
    expect(rank.counters().calls == 2, "two calls");
    expect(rank.change() == "generation 0, gone [], joined 0, last call 0", "the first generation");
    ok(allsum_cuda_comm_leave(rank.comm));
  });
}

TEST_CASE("the only node of a job ends when one of its ranks leaves or has gone") {
  const bool leaves = GENERATE(true, false);
  run({1, 2}, [&](Rank& rank) {
    if (rank.gpu == 0) expect_given_up(rank.regroup());
    if (rank.gpu == 1 && leaves) ok(allsum_cuda_comm_leave(rank.comm));
  });
}

TEST_CASE("a node joins, and can outlive the nodes that took it in") {
  const auto [nodes, gpus] = GENERATE(table<int, int>({{2, 2}, {1, 2}, {1, 1}}));
  const int members = nodes * gpus;
  const int joiners = gpus;
  const ScopedEnvironment launcher(Environment{{"LOCAL_WORLD_SIZE", cat(gpus)}, {"WORLD_SIZE", "99"}});
  run({.nodes = nodes, .gpus = gpus, .joiners = gpus}, [&](Rank& rank) {
    const bool is_member = rank.comm != nullptr;
    if (is_member) {
      rank.check_calls({{.count = 3}});
      regroup_until_changed(rank);
    } else {
      rank.setup.network.world_size = 0;
      if (rank.setup.network.rank == 0) rank.setup.network.rank = -1;
      ok(rank.join_running_job());
    }
    expect_generation(rank, rank.gpu, members + joiners,
                      cat("generation 1, gone [], joined ", joiners, ", last call ", is_member ? 1 : 0));
    rank.meet();
    if (is_member) return abort_own(rank);
    expect_lost_call(rank);
    ok(rank.shrink());
    expect(rank.rank == rank.gpu - members && rank.change().starts_with("generation 2, gone [0"), "a shrink");
    rank.check_calls({{.count = 701}});
  });
}

TEST_CASE("a node that does not fit is refused, and the job goes on as it was") {
  struct Misfit {
    int gpus;
    void (*spoil)(Rank&);
    std::string words;
  };
  const Misfit misfit = GENERATE(
      Misfit{1, [](Rank&) {}, R"(the job's have 2 and host "new" joins with 1)"},
      Misfit{3, [](Rank&) {}, "joins with 3"},
      Misfit{2, [](Rank& rank) { rank.setup.cuda.slice_bytes /= 2; }, "ALLSUM_CUDA_SLICE"},
      Misfit{2, [](Rank& rank) { rank.setup.network.wire = "bf16"; }, "ALLSUM_WIRE"},
      Misfit{2, [](Rank& rank) { rank.setup.cuda.host_id = "node-1"; }, "is a node of the job already"},
      Misfit{2, [](Rank& rank) { rank.setup.cuda.device = 9; }, "the same GPU"},
      Misfit{2, [](Rank& rank) { fake_cuda::break_nccl(rank.gpu); }, ""});
  std::atomic<int> refused = 0;
  bool is_over = false;
  std::barrier round(4, [&]() noexcept { is_over = refused == misfit.gpus; });
  run({.joiners = misfit.gpus}, [&](Rank& rank) {
    if (!rank.comm) {
      misfit.spoil(rank);
      const allsum_status status = rank.join_running_job();
      if (!misfit.words.empty()) expect_failure(status, ALLSUM_MISMATCH, misfit.words);
      expect(status != ALLSUM_OK && !rank.comm, "no communicator");
      ++refused;
      return;
    }
    while (!is_over) {
      ok(rank.regroup());
      round.arrive_and_wait();
    }
    expect_generation(rank, rank.gpu, 4, "generation 0, gone [], joined 0, last call 0");
  });
}

TEST_CASE("a node that hangs while it is taken in does not cost the members their job") {
  const auto short_limit = [](Setup& setup) { setup.network.join_timeout_seconds = 6; };
  bool is_over = false;
  std::barrier round(2, [&]() noexcept { is_over = fake_cuda::activity(2).held > 0; });
  run({.nodes = 1, .adjust = short_limit, .joiners = 2}, [&](Rank& rank) {
    if (!rank.comm) {
      rank.setup.network.join_timeout_seconds = 60;
      fake_cuda::hold(rank.gpu, Work::kCollective);
      return expect_failure(rank.join_running_job(), ALLSUM_TIMED_OUT, "generation 1 did not start");
    }
    while (!is_over) {
      ok(rank.regroup());
      round.arrive_and_wait();
    }
    fake_cuda::resume(rank.gpu + 2, Work::kCollective);
    expect_generation(rank, rank.gpu, 2, "generation 0, gone [], joined 0, last call 0");
  });
}

TEST_CASE("bad arguments to a change are refused, and the communicator goes on") {
  run({2, 1}, [](Rank& rank) {
    const auto refused = [](allsum_status status, const std::string& words) {
      expect_failure(status, ALLSUM_INVALID_ARGUMENT, words);
    };
    allsum_cuda_comm* next = nullptr;
    refused(allsum_cuda_comm_shrink(nullptr, &next), "communicator is null");
    refused(allsum_cuda_comm_regroup(rank.comm, nullptr), "place for the communicator");
    refused(allsum_cuda_comm_exclude(rank.comm, nullptr, 1), "`ranks` is NULL");
    for (const int bad : {-1, rank.rank, 2})
      refused(allsum_cuda_comm_exclude(rank.comm, &bad, 1), cat("cannot exclude ", bad));
    refused(allsum_cuda_comm_change(rank.comm, nullptr, nullptr, 0), "`size`");
    rank.check_calls({{.count = 5}});
  });
  const ScopedEnvironment one_id(Environment{{"NCCL_COMM_ID", "127.0.0.1:1"}});
  run({1, 2}, [](Rank& rank) {
    expect_failure(rank.regroup(), ALLSUM_INVALID_ARGUMENT, "NCCL_COMM_ID");
    rank.check_calls({{.count = 5}});
  });
}

}  // namespace allsum::test
