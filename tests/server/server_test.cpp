// allsum-server as an operator meets it.
#include <fcntl.h>
#include <sys/stat.h>

#include <algorithm>
#include <csignal>
#include <sstream>

#include "tests/support/catch.hpp"
#include "tests/support/ranks.hpp"
#include "tests/support/raw_connection.hpp"
#include "tests/support/reducer.hpp"
#include "tests/support/reference.hpp"
#include "tests/support/temporary_folder.hpp"

using namespace allsum;
using proto::Dtype;

namespace {

bool sums_exactly(test::Ranks& ranks, size_t count, uint64_t seed) {
  auto buffers = reference::make_inputs(Dtype::kInt32, ranks.size(), count, seed);
  const reference::Bytes expected = reference::fold(Dtype::kInt32, proto::Op::kSum, buffers);
  ranks.run([&](Communicator& comm, int rank) {
    comm.allreduce(buffers[rank].data(), buffers[rank].data(), count, ALLSUM_INT32, ALLSUM_SUM);
  });
  return std::ranges::count(buffers, expected) == ranks.size();
}

// Appends to `text`. Returns 0 at the end of the pipe, and -1 if more may come.
ssize_t read_available(const net::Fd& pipe, std::string& text) {
  for (std::array<char, 4096> block{};;) {
    const ssize_t size = read(pipe.get(), block.data(), block.size());
    if (size <= 0) return size;
    text.append(block.data(), size);
  }
}

}  // namespace

TEST_CASE("a bad flag or variable gives one line that names it") {
  const std::vector<std::pair<std::vector<std::string>, std::string>> cases = {
      {{"--port", "3"}, "unknown argument \"--port\""},
      {{"--threads", "0"}, "--threads"},
      {{"--threads"}, "--threads"},
      {{"--memory", "lots"}, "--memory"},
      {{"--listen", "127.0.0.1:99999"}, "--listen"},
      {{"--listen", "a\nb"}, "--listen"},
      {{"--listen", "127.0.0.1:0", "--metrics", "::1"}, "--metrics"},
      {{"--log-level", "loud"}, "--log-level"},
      {{"--token-file", "/no/such/file"}, "--token-file"},
      {{"--log-format", "xml"}, "--log-format"},
      {{"--max-jobs", "0"}, "--max-jobs"},
      {{"--ready-fd", "three"}, "--ready-fd"},
      {{"--ready-fd", "999"}, "a descriptor that is open for writing"},
      {{"--require-encryption"}, "--require-encryption needs a token"},
  };
  for (auto [command, named] : cases) {
    command.insert(command.begin(), test::built("bin/allsum-server"));
    test::Process server(command);
    CHECK(server.wait() == 2);
    const std::string said = server.err();
    CHECK_THAT(said, Has(named));
    CHECK(std::ranges::count(said, '\n') == 1);
  }
}

TEST_CASE("a port that is taken gives status 1, since another try may succeed") {
  const test::Reducer occupant;
  test::Process server({test::built("bin/allsum-server"), "--listen", occupant.address()});
  CHECK(server.wait() == 1);
  CHECK_THAT(server.err(), Has(occupant.address() + ": Address already in use"));
}

TEST_CASE("it writes its address to --ready-fd as one line, and closes that") {
  std::array<int, 2> ends{};
  REQUIRE(pipe2(ends.data(), O_NONBLOCK) == 0);
  const net::Fd pipe(ends[0]);
  test::Process server(
      {test::built("bin/allsum-server"), "--listen", "127.0.0.1:0", "--ready-fd", std::to_string(ends[1])});
  close(ends[1]);
  std::string line;
  test::wait_until("the end of the pipe", [&] { return read_available(pipe, line) == 0; });
  REQUIRE(line.find_first_of(" \n") == line.size() - 1);
  line.pop_back();
  CHECK_NOTHROW(test::Ranks(line, 1));
}

TEST_CASE("it says where it listens at every log level") {
  test::Reducer reducer({"--log-level", "error"});
  reducer.process().wait_for_output("info: listening on " + reducer.address());
  CHECK_THAT(reducer.process().err(), Has("metrics on 127.0.0.1:"));
}

TEST_CASE("a log that nobody reads delays neither a job nor the exit on SIGTERM") {
  const test::TemporaryFolder folder;
  const std::string path = folder.path + "/log";
  REQUIRE(mkfifo(path.c_str(), 0600) == 0);
  const net::Fd pipe(open(path.c_str(), O_RDWR | O_NONBLOCK | O_CLOEXEC));
  while (write(pipe.get(), "-", 1) == 1) {
  }
  test::Reducer reducer({}, {}, {"sh", "-c", R"(exec "$@" 2>"$0")", path});
  std::optional<test::Ranks> ranks;
  SECTION("idle") {}
  SECTION("with a job") { CHECK(sums_exactly(ranks.emplace(reducer.address(), 2), 10, 1)); }
  SECTION("and the lines that were dropped are counted") {
    std::string log;
    test::wait_until("the count", [&] {
      read_available(pipe, log);
      test::RawConnection(reducer.address()).send_bytes("each stranger is worth a line");
      return log.find(" earlier lines were dropped") != std::string::npos;
    });
  }
  reducer.process().signal(SIGTERM);
  CHECK(reducer.process().wait() == 0);
}

TEST_CASE("it has the flags that were released") {
  test::Process server({test::built("bin/allsum-server"), "--help"});
  CHECK(server.wait() == 0);
  for (const std::string flag :
       {"listen", "threads", "memory", "max-jobs", "metrics", "token-file", "log-level", "log-format",
        "ready-fd", "no-auth", "require-encryption", "version"}) {
    CHECK_THAT(server.out(), Has("--" + flag + " "));
  }
}

TEST_CASE("it has the metrics that were released") {
  std::istringstream released(R"(allsum_build_info gauge
allsum_uptime_seconds gauge
allsum_received_bytes_total counter
allsum_sent_bytes_total counter
allsum_chunks_total counter
allsum_calls_total counter
allsum_jobs gauge
allsum_memory_reserved_bytes gauge
allsum_memory_limit_bytes gauge
allsum_view_changes_total counter
allsum_refusals_total counter
allsum_job_ranks gauge
allsum_job_world_size gauge
allsum_job_reducers_out gauge
allsum_job_result_bytes_total counter
allsum_job_stalled_seconds gauge
allsum_rank_wait_seconds_total counter
allsum_rank_awaited gauge
allsum_rank_first_non_finite_call gauge)");
  const test::Reducer reducer;
  const test::Ranks ranks(reducer.address(), 1, {}, "j");
  const std::string page = reducer.get("/metrics");
  for (std::string line; std::getline(released, line);) CHECK_THAT(page, Has("# TYPE " + line + "\n"));
  CHECK_THAT(page,
             Has("allsum_build_info{version=") && Has(R"(wait_seconds_total{name="j",group="j",rank="0"})"));
}

TEST_CASE("it serves several jobs at once, and sleeps when they have gone") {
  test::Reducer reducer;
  {
    std::deque<test::Ranks> jobs;
    for (int size = 1; size <= 4; ++size) jobs.emplace_back(reducer.address(), size);
    CHECK(reducer.metric("allsum_jobs") == 4);
    std::vector<std::future<bool>> results;
    results.reserve(jobs.size());
    for (test::Ranks& job : jobs)
      results.push_back(std::async(std::launch::async, sums_exactly, std::ref(job), 50'000, job.size()));
    for (auto& result : results) CHECK(result.get());
  }
  test::wait_until("the jobs to end", [&] { return reducer.metric("allsum_memory_reserved_bytes") == 0; });
  test::wait_until("half a second in which no thread runs", [&] {
    // These counters change whenever a thread runs.
    const auto counters = [&] {
      return reducer.thread_file("allsum-control", "schedstat") +
             reducer.thread_file("allsum-lane", "schedstat");
    };
    const std::string before = counters();
    std::this_thread::sleep_for(std::chrono::milliseconds(500));
    return !before.empty() && counters() == before;
  });
}

TEST_CASE(
    "a call far larger than --memory streams through, and a job that does not fit is told the figures") {
  test::Reducer reducer({"--memory", "2M"});
  test::Ranks small(reducer.address(), 2);
  CHECK(sums_exactly(small, 1'500'000, 1));

  const std::string job = test::unique_job();
  const auto outcomes = test::on_each_rank(
      2, [&](int rank) { Communicator(test::options_for(reducer.address(), job, rank, 64)); });
  for (const test::Outcome& outcome : outcomes) {
    CHECK(outcome.status == ALLSUM_REFUSED);
    CHECK_THAT(outcome.error, Has("64 ranks needs 6.034 MiB") && Has("--memory 2 MiB"));
  }
  CHECK(sums_exactly(small, 10, 2));
}
