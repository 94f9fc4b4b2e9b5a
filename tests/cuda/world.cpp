#include "tests/cuda/world.hpp"

#include <cuda_runtime_api.h>

#include <atomic>
#include <cstdlib>
#include <thread>

#include "common/base/text.hpp"
#include "tests/support/catch.hpp"

namespace allsum::test {
namespace {

std::string running_test;

// A rank's exception is left uncaught. Unwinding would wait for the GPU, and the other ranks for this one.
[[noreturn]] void report_and_exit() {
  try {
    if (std::current_exception()) throw;
  } catch (const std::exception& error) {
    std::fprintf(stderr, "FAILED: %s: %s\n", running_test.c_str(), error.what());
  }
  std::_Exit(1);
}

}  // namespace

std::vector<std::string> creation_outcomes(const Shape& shape, const std::function<void(Rank&)>& body) {
  static int jobs = 0;
  const std::string job = cat("cuda-test-", getpid(), "-", ++jobs);
  const char* servers = shape.servers.empty() ? nullptr : shape.servers.c_str();
  const int world_size = shape.nodes * shape.gpus;
  const int gpus = world_size + shape.joiners;
  fake_cuda::reset(shape.behaviour);
  std::barrier barrier(gpus);
  std::vector<std::string> outcomes(gpus);
  std::atomic<int> running = gpus;

  const auto be_rank = [&](int number) {
    const bool is_joiner = number >= world_size;
    const std::string host =
        is_joiner ? "new" : cat("node-", shape.interleaved ? number % shape.nodes : number / shape.gpus);
    Setup setup{{sizeof(allsum_options), number, world_size, servers, job.c_str()},
                {sizeof(allsum_cuda_options), -1, nullptr, host.c_str(), 4096 + kSlots * kSlice, kSlice}};
    setup.network.timeout_seconds = shape.timeout_seconds;
    setup.network.join_timeout_seconds = 60;
    if (is_joiner) {
      setup.network.rank -= world_size;
      setup.network.world_size = shape.joiners;
    }
    {
      Rank rank(number, barrier, setup);
      if (shape.adjust) shape.adjust(setup);
      const allsum_status status = is_joiner ? ALLSUM_OK : rank.join(&setup.network, &setup.cuda);
      if (status != ALLSUM_OK) outcomes[number] = describe_failure(nullptr);
      expect(!rank.comm || (rank.rank == number && rank.world_size == world_size), "its rank");
      rank.meet();
      if (status == ALLSUM_OK && body) body(rank);
    }
    if (fake_cuda::activity(number).objects != 0) outcomes[number] += "something of CUDA's was left over";
    --running;
  };

  running_test = cat(Catch::getResultCapture().getCurrentTestName(), ", with ", shape.nodes, " nodes of ",
                     shape.gpus, " GPUs");
  std::set_terminate(report_and_exit);
  std::vector<std::jthread> threads;
  threads.reserve(gpus + 1);
  for (int number = 0; number < gpus; ++number) threads.emplace_back(be_rank, number);
  threads.emplace_back([&] { wait_until("the ranks to end", [&] { return running == 0; }, Seconds(120)); });
  threads.clear();
  return outcomes;
}

void run(const Shape& shape, const std::function<void(Rank&)>& body) {
  for (const auto& outcome : creation_outcomes(shape, body))
    REQUIRE(outcome == "");  // NOLINT: shows the text
}

void fail_midway(Rank& rank, CheckedCall& call, void (*inject)(Rank&)) {
  const auto stage = rank.counters().nodes > 1 ? fake_cuda::Work::kToHost : fake_cuda::Work::kCollective;
  if (rank.rank == 1) fake_cuda::hold(1, stage);
  ok(call.queue());
  rank.meet();
  if (rank.rank != 1) return;
  wait_until("the stage to be reached", [] { return fake_cuda::activity(1).held > 0; });
  inject(rank);
  allsum_cuda_wait(rank.comm, allsum_cuda_last_ticket(rank.comm));
  fake_cuda::resume(1, stage);
}

std::string describe_failure(allsum_cuda_comm* comm) {
  allsum_failure failure{sizeof failure};
  std::array<int, fake_cuda::kMostGpus> ranks{};
  ok(allsum_cuda_comm_failure(comm, &failure, ranks.data(), ranks.size()));
  std::string list;
  for (int i = 0; i < failure.rank_count; ++i) list += cat(i > 0 ? " " : "", ranks[i]);
  return cat(allsum_status_name(failure.status), ", ranks [", list, "], call ", failure.call, ", reducer ",
             failure.reducer ? failure.reducer : "none", ": ", failure.message);
}

void expect_failure(allsum_status actual, allsum_status wanted, const std::string& words) {
  const std::string message = actual > ALLSUM_IN_PROGRESS ? describe_failure(nullptr) : "";
  expect(actual == wanted && message.find(words) != std::string::npos,
         cat(allsum_status_name(wanted), " with '", words, "', but got ", allsum_status_name(actual), ": ",
             message));
}

void give_time_to_go_wrong() {
  static const char* const seconds = std::getenv("SECONDS_TO_GO_WRONG");
  std::this_thread::sleep_for(Seconds(seconds ? std::stod(seconds) : 0.1));
}

}  // namespace allsum::test
