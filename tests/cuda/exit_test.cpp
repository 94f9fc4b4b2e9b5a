// allsum_cuda_comm_set_exit_on_failure. Each job runs in a child process, which it may end.
#include <sys/wait.h>
#include <unistd.h>

#include <cstdio>

#include "common/net/fd.hpp"
#include "tests/cuda/world.hpp"
#include "tests/support/catch.hpp"

namespace allsum::test {
namespace {

// What the child wrote to stderr, and then its exit status.
std::string run_in_child(const Shape& shape, const std::function<void(Rank&)>& body) {
  pool();  // so that the reducers are the parent's
  std::array<int, 2> ends{};
  REQUIRE(pipe(ends.data()) == 0);
  const net::Fd reader(ends[0]);
  const pid_t child = fork();
  if (child == 0) {
    dup2(ends[1], STDERR_FILENO);
    try {
      run(shape, body);
    } catch (...) {
      std::_Exit(2);
    }
    std::_Exit(0);
  }
  close(ends[1]);
  std::string said;
  for (char letter = 0; read(reader.get(), &letter, 1) == 1;) said += letter;
  int status = 0;
  REQUIRE(waitpid(child, &status, 0) == child);
  return said + "status " + std::to_string(WIFEXITED(status) ? WEXITSTATUS(status) : -1);
}

}  // namespace

TEST_CASE("a failure ends the process before the stream goes on, if the program asked for that") {
  const auto [nodes, gpus] = GENERATE(table<int, int>({{2, 2}, {2, 1}, {1, 2}}));
  const Shape shape{nodes, gpus};
  // Only the rank `guarded` asks to end the process.
  const auto output = [&](int guarded, void (*inject)(Rank&)) {
    return run_in_child(shape, [&](Rank& rank) {
      allsum_cuda_comm_set_exit_on_failure(rank.comm, rank.rank == guarded);
      CheckedCall call({.count = 5003}, rank.comm);
      fail_midway(rank, call, inject);
      if (cudaStreamSynchronize(rank.streams[0]) == cudaSuccess && rank.rank == guarded)
        std::fputs("the stream went on\n", stderr);
    });
  };
  const auto check_ended = [&](int guarded, void (*inject)(Rank&), const std::string& cause) {
    CHECK_THAT(output(guarded, inject), Has("ending the process of rank " + std::to_string(guarded)) &&
                                            Has(cause) && Has("status 1") && !Has("went on"));
  };
  check_ended(0, abort_own, "rank 1");
  check_ended(1, fault_gpu, "illegal memory");
  if (gpus > 1) check_ended(1, break_nccl, "NCCL");
  CHECK_THAT(output(1, abort_own), Has("the stream went on") && Has("status 0"));
}

TEST_CASE("a failure with no call unfinished leaves the process alone") {
  const std::string said = run_in_child({1, 2}, [](Rank& rank) {
    allsum_cuda_comm_set_exit_on_failure(rank.comm, 1);
    run_checked_calls({{{.count = 3}}}, rank.comm, rank.streams);
    rank.meet();
    if (rank.rank == 1) abort_own(rank);
    rank.meet();
    expect_failure(
        allsum_cuda_allreduce(nullptr, nullptr, 0, ALLSUM_INT8, ALLSUM_SUM, rank.comm, rank.streams[0]),
        rank.rank == 1 ? ALLSUM_ABORTED : ALLSUM_PEER_LOST, "aborted");
  });
  CHECK(said == "status 0");
}

}  // namespace allsum::test
