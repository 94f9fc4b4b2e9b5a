// What a process's communicators share.
#include <deque>
#include <filesystem>
#include <fstream>

#include "tests/support/catch.hpp"
#include "tests/support/ranks.hpp"
#include "tests/support/reducer.hpp"

using namespace allsum;

namespace {

size_t library_threads() {
  size_t count = 0;
  for (const auto& task : std::filesystem::directory_iterator("/proc/self/task")) {
    std::string name;
    std::ifstream(task.path() / "comm") >> name;
    count += name == "allsum-io" || name == "allsum-control" ? 1 : 0;
  }
  return count;
}

void check_sum(test::Ranks& ranks, int salt) {
  constexpr int kCount = 100'000;
  ranks.run([&](Communicator& comm, int rank) {
    std::vector<int32_t> values(kCount);
    for (int i = 0; i < kCount; ++i) values[i] = (rank + 1) * i + salt;
    comm.allreduce(values.data(), values.data(), values.size());
    for (int i = 0; i < kCount; ++i) {
      if (values[i] != 3 * i + 2 * salt) throw Error(ALLSUM_MISMATCH, "a wrong sum");
    }
  });
}

}  // namespace

TEST_CASE("communicators share three threads, and one that stalls or ends leaves the others alone") {
  const test::ScopedEnvironment threads({{"ALLSUM_THREADS", "2"}, {"ALLSUM_LANES", "2"}});
  test::Reducer reducer({"--threads", "2"});
  std::deque<test::Ranks> jobs;
  for (int job = 0; job < 6; ++job) {
    check_sum(jobs.emplace_back(reducer.address(), 2), job);
    CHECK(library_threads() == 3);
  }

  std::vector<float> unmatched(8 << 20, 1);
  Request stalled = jobs[0][0].iallreduce(unmatched.data(), unmatched.data(), unmatched.size());
  check_sum(jobs[1], 7);
  CHECK_FALSE(stalled.test());
  jobs[0][0].abort();
  jobs.pop_front();
  for (test::Ranks& job : jobs) check_sum(job, 8);
  CHECK(jobs[0][0].counters().sends > 0);
  jobs.clear();
  test::wait_until("the threads to end with the last communicator", [] { return library_threads() == 0; });
}
