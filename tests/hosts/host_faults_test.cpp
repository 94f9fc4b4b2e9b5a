// Ranks that combine fail as ranks that do not: with the same status, and the same rank named.
#include <csignal>

#include "common/base/text.hpp"
#include "tests/hosts/hosts.hpp"
#include "tests/support/catch.hpp"

using namespace allsum;
using namespace allsum::test;

namespace {

std::vector<int> blamed_by(Communicator& comm) {
  allsum_failure failure{sizeof failure};
  std::vector<int> ranks(8);
  allsum_comm_failure(comm.get(), &failure, ranks.data(), 8);
  ranks.resize(failure.rank_count);
  return ranks;
}

std::deque<Process> start_on_hosts(const Pool& pool, const std::string& placement,
                                   const Environment& extra = {}, const std::string& wrapper = "") {
  const std::string job = unique_job();
  std::deque<Process> workers;
  for (int rank = 0; rank < std::ssize(placement); ++rank) {
    Environment environment = CombiningJob::with_shared_memory(extra);
    environment["NCCL_HOSTID"] = placement.substr(rank, 1);
    workers.emplace_back(
        std::vector<std::string>{"/bin/sh", "-c", wrapper + "exec \"$0\"", built("bin/checked-worker")},
        rank_environment(pool.servers(), job, rank, static_cast<int>(placement.size()), environment));
  }
  for (Process& worker : workers) worker.wait_for_output("calls=");
  return workers;
}

}  // namespace

TEST_CASE("ranks that disagree on a call are told so, and the call before it still finishes") {
  const std::string placement = GENERATE("aaa", "aab", "abb");
  const size_t odd_count = GENERATE(size_t{1001}, size_t{3} << 20);
  CombiningJob job(placement, 1);
  const InputTable table = job.table();
  CallOnAllRanks earlier(job.ranks, table, {1 << 20});
  std::vector<std::vector<float>> buffers = {std::vector(1000, 1.0F), std::vector(odd_count, 1.0F),
                                             std::vector(1000, 1.0F)};
  const std::vector<Outcome> outcomes = job.ranks.attempt([&](Communicator& comm, int rank) {
    comm.allreduce(buffers[rank].data(), buffers[rank].data(), buffers[rank].size());
  });
  CHECK_NOTHROW(earlier.finish());
  for (int rank = 0; rank < 3; ++rank) {
    CAPTURE(placement, odd_count, rank, outcomes[rank].error);
    CHECK(outcomes[rank].status == ALLSUM_MISMATCH);
    CHECK_THAT(outcomes[rank].error,
               Has("call 2") && Has(cat("rank 1 asked for all-reduce (sum) of ", odd_count)));
    CHECK(blamed_by(job.ranks[rank]) == std::vector{1});
    CHECK(buffers[rank] == std::vector(buffers[rank].size(), 1.0F));
  }
}

TEST_CASE("a rank that is late, has closed or has aborted is named on every host") {
  const std::string placement = GENERATE("aaa", "aabb");
  const std::string how = GENERATE("to make it", "closed its communicator after 1 calls", "aborted");
  const bool is_late = how == "to make it";
  CombiningJob job(placement, 1,
                   is_late ? Environment{{"ALLSUM_TIMEOUT", "4"}, {"ALLSUM_SILENCE", "2"}} : Environment());
  job.check(job.table(), {5000});
  if (how == "aborted") job.ranks[1].abort();
  if (!is_late) job.ranks.destroy(1);
  const std::vector<Outcome> outcomes = job.ranks.attempt([](Communicator& comm, int rank) {
    std::vector<float> values(100'000, 1);
    if (rank != 1) comm.allreduce(values.data(), values.data(), values.size());
  });
  for (int rank = 0; rank < job.ranks.size(); rank += rank == 0 ? 2 : 1) {
    CAPTURE(placement, how, rank);
    CHECK(outcomes[rank].status == (is_late ? ALLSUM_TIMED_OUT : ALLSUM_PEER_LOST));
    CHECK_THAT(outcomes[rank].error, Has("rank 1") && Has(how));
    CHECK(blamed_by(job.ranks[rank]) == std::vector{1});
  }
}

TEST_CASE("a rank that closes at once leaves the others their last call") {
  const std::string placement = GENERATE("aaa", "aabb", "aaab");
  CombiningJob job(placement, 2);
  const InputTable table = job.table();
  std::vector<std::string> differences(placement.size());
  const auto outcomes = on_each_rank(job.ranks.size(), [&](int rank) {
    differences[rank] = CheckedCall(job.ranks[rank], table, {2 << 20, proto::Kind::kBroadcast}).finish();
    job.ranks.destroy(rank);
  });
  for (size_t rank = 0; rank < placement.size(); ++rank)
    CHECK_THAT(outcomes[rank].error + differences[rank], Catch::Matchers::Equals(""));
  job.pool[0].wait_for_metric("allsum_jobs", 0);
}

TEST_CASE("a pool that stays away ends the calls with its name") {
  CombiningJob job("aabb", 1, {{"ALLSUM_TIMEOUT", "4"}, {"ALLSUM_SILENCE", "2"}});
  job.pool[0].kill();
  for (const Outcome& outcome : CallOnAllRanks(job.ranks, job.table(), {100'000}).outcomes()) {
    CHECK(outcome.status == ALLSUM_POOL_LOST);
    CHECK_THAT(outcome.error, Has("call 1") && Has(job.pool[0].address()));
  }
}

TEST_CASE("a pool with no room for the rails refuses the job on every rank") {
  const ScopedEnvironment scope(CombiningJob::with_shared_memory({}));
  const Pool pool(1, {"--max-jobs", "1"});
  const std::string job = unique_job(), servers = pool.servers();
  const auto outcomes = on_each_rank(3, [&](int rank) {
    Options options = options_for(servers, job, rank, 3);
    options.host_id = rank < 2 ? "a" : "b";
    const Communicator comm(options);
  });
  for (const Outcome& outcome : outcomes) CHECK_THAT(outcome.error, Has("--max-jobs"));
}

TEST_CASE("a rank that is killed inside a host is named by all, and leaves nothing in /dev/shm") {
  const std::string placement = GENERATE("aaa", "aabb", "abbb");
  const Pool pool(2);
  std::deque<Process> workers = start_on_hosts(pool, placement);
  CHECK_THAT(read_file(cat("/proc/", workers[1].pid(), "/maps")), Has("memfd:allsum") && !Has("/dev/shm"));
  workers[1].signal(SIGKILL);
  for (size_t rank = 0; rank < workers.size(); rank += rank == 0 ? 2 : 1) {
    CHECK(workers[rank].wait() == 3);
    CHECK_THAT(workers[rank].err(),
               Has("peer lost: lost rank 1: the process has ended") && !Has("wrong result"));
  }
}

TEST_CASE("a rank that is stopped inside a host is named, and waited for until the timeout") {
  const std::string placement = GENERATE("aaa", "aabb");
  const Pool pool(1);
  std::deque<Process> workers =
      start_on_hosts(pool, placement, {{"ALLSUM_SILENCE", "2"}, {"ALLSUM_TIMEOUT", "6"}});
  workers[1].signal(SIGSTOP);
  workers[0].wait_for_output("waiting for rank 1, whose process seems to be stopped");
  workers[1].signal(SIGCONT);
  const size_t printed = workers[0].out().size();
  wait_until("the job to go on", [&] { return workers[0].out().size() > printed; });
  workers[1].signal(SIGSTOP);
  for (size_t rank = 0; rank < workers.size(); rank += rank == 0 ? 2 : 1) {
    CHECK(workers[rank].wait() == 3);
    CHECK_THAT(workers[rank].err(),
               Has("timed out") && Has("still waiting for rank 1, whose process seems to be stopped"));
  }
}

TEST_CASE("after an abort, destroying does not wait for a stopped rank of another host") {
  const Pool pool(1);
  const std::string job = unique_job();
  // Heartbeats are so rare that the rails never hear of the stopped rank's last results.
  Environment settings = CombiningJob::with_shared_memory({{"ALLSUM_SILENCE", "200"}, {"NCCL_HOSTID", "a"}});
  WorkerProcess first(pool.servers(), job, 0, 3, settings), second(pool.servers(), job, 1, 3, settings);
  settings["NCCL_HOSTID"] = "b";
  WorkerProcess other(pool.servers(), job, 2, 3, settings);
  other.wait_for_output("calls=");
  other.signal(SIGSTOP);
  first.signal(SIGUSR2);
  CHECK(first.wait() == 3);
  other.signal(SIGCONT);  // the survivors settle with each other
  CHECK((second.wait() == 3 && other.wait() == 3));
}

TEST_CASE("an abort after a neighbour has closed does not wait for another host to get its results") {
  // The silence limit is long, since a stall would end the hold.
  const ScopedEnvironment scope(CombiningJob::with_shared_memory({{"ALLSUM_SILENCE", "30"}}));
  const Hosts hosts = hosts_of("aba");
  RelayedPool pool(1);
  Ranks ranks(pool.servers(), 3, [&](Options& options) { options.host_id = hosts[options.rank].c_str(); });
  // Enough for the call's marker, and not for its pieces.
  pool.relay(0).hold_answers(1, 1000);
  const InputTable table(3, proto::Dtype::kFloat32, proto::Op::kSum, hosts);
  CallOnAllRanks call(ranks, table, {2000});
  call.finish(0);
  call.finish(2);
  const std::jthread closing([&] { ranks.destroy(2); });
  wait_until("rank 0 to see the close", [&] { return blamed_by(ranks[0]) == std::vector{2}; });
  ranks[0].abort();
  ranks.destroy(0);
  // Had rank 0 waited, rank 1's call would have finished.
  ranks[1].abort();
  CHECK(outcome_of([&] { call.finish(1); }).status == ALLSUM_ABORTED);
}

TEST_CASE("where there is too little shared memory the job still runs, and says so once") {
  const Pool pool(1);
  std::deque<Process> workers = start_on_hosts(pool, "aabb", {}, "ulimit -f 4096; ");
  workers[0].signal(SIGUSR1);
  std::string said;
  for (Process& worker : workers) {
    CHECK(worker.wait() == 0);
    CHECK_THAT(worker.out(), Has("hosts=4"));
    said += worker.err();
  }
  CHECK_THAT(said, Has("rank 0: it cannot share memory") && Has("ulimit -f"));
  CHECK(std::ranges::count(said, '\n') == 1);
}
