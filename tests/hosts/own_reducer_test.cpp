// The reducers that workers' hosts run for their own job, and reducers that have several addresses.
#include <csignal>
#include <regex>

#include "common/base/text.hpp"
#include "tests/hosts/hosts.hpp"
#include "tests/support/catch.hpp"

using namespace allsum;
using namespace allsum::test;

namespace {

// Its address() starts with its secret.
Reducer start_own(const Environment& environment = {}) {
  return Reducer({"--own", "--threads", "1"}, environment);
}

std::string without_secret(const std::string& report) { return report.substr(report.find('@') + 1); }

Ranks join_own(const std::string& own_reducers, const char* servers = nullptr, const char* token = nullptr) {
  return Ranks("", 2, [&](Options& options) {
    options.servers = servers;
    options.own_reducers = own_reducers.c_str();
    options.token = token;
  });
}

// Each under an `allsum run` of its own, as on several hosts.
std::deque<Process> run_on_hosts(const Pool& pool, int count, const Environment& extra = {}) {
  const std::string job = unique_job();
  std::deque<Process> hosts;
  for (int rank = 0; rank < count; ++rank) {
    Environment environment = extra;
    environment["NCCL_HOSTID"] = cat("host", rank);
    hosts.emplace_back(
        std::vector<std::string>{built("bin/allsum"), "run", "--", built("bin/checked-worker")},
        rank_environment(pool.servers(), job, rank, count, environment));
  }
  return hosts;
}

}  // namespace

TEST_CASE("a job runs on its own reducers alone") {
  const Reducer first = start_own(), second = start_own();
  const Warnings warnings;
  Ranks ranks = join_own(cat(first.address(), ", ", second.address()));
  check_allreduce(ranks);
  CHECK(bytes_from(ranks[0], without_secret(first.address())) > 0);
  CHECK(bytes_from(ranks[1], without_secret(second.address())) > 0);
  CHECK(warnings.all().empty());
}

TEST_CASE("an own reducer serves only those who have both its secret and the pool's token") {
  const Reducer own = start_own({{"ALLSUM_TOKEN", "pool"}}), other = start_own({{"ALLSUM_TOKEN", "pool"}});
  const std::string address = without_secret(own.address());
  const std::string others_secret = other.address().substr(0, other.address().find('@'));
  CHECK_NOTHROW(join_own(own.address(), nullptr, "pool"));
  CHECK_THROWS_WITH(join_own(own.address()), Has("wrong token"));
  CHECK_THROWS_WITH(join_own(cat(others_secret, "@", address), nullptr, "pool"),
                    Has("wrong token") && !Has(others_secret));
  CHECK_THROWS_WITH(join_own("", address.c_str(), "pool"), Has("wrong token"));
  CHECK_THROWS_WITH(join_own("", address.c_str()), Has("needs a token"));
}

TEST_CASE("a bad list of own reducers is refused, and its secrets are not shown") {
  CHECK_THROWS_WITH(join_own("hush"), Has("SECRET@HOST:PORT") && !Has("hush"));
  CHECK_THROWS_WITH(join_own("hush@a b"), Has("options.own_reducers") && !Has("hush"));
}

TEST_CASE("own reducers that cannot be reached cost no warning and no failover") {
  const Pool pool(1);
  Reducer gone = start_own();
  gone.kill();
  const Warnings warnings;
  Ranks ranks = join_own(gone.address(), pool.servers().c_str());
  check_allreduce(ranks);
  const allsum_counters counters = ranks[0].counters();
  CHECK(std::vector{counters.reducers, counters.reducers_in_use} == std::vector{1, 1});
  CHECK(counters.failovers == 0);
  CHECK(warnings.all().empty());
}

TEST_CASE("a job with own reducers leaves a private pool alone, and its made-up token") {
  const Environment token = {{"ALLSUM_TOKEN", "private-" + std::string(32, '0') + "users"}};
  const Pool pool(1, {}, token);
  const Reducer own = start_own({{"ALLSUM_TOKEN", "private-" + std::string(32, '1') + "users"}});
  const ScopedEnvironment scope(
      {*token.begin(), {"ALLSUM_SERVERS", pool.servers()}, {"ALLSUM_PRIVATE_POOL", pool.servers()}});
  Ranks ranks = join_own(own.address());
  check_allreduce(ranks);
  CHECK(pool.metric("allsum_jobs") == 0);
}

TEST_CASE("an idle own reducer sleeps, and one whose input has ended stays only while it has a job") {
  Process feeder({"/bin/sleep", "600"});
  Reducer own({"--own", "--while-stdin-open"}, {},
              {"/bin/bash", "-c",
               cat("exec \"$@\" < <(exec tail --pid ", feeder.pid(), " -s 0.05 -f /dev/null)"), "-"});
  std::optional<Ranks> ranks = join_own(own.address());
  ranks.reset();
  const auto wakes = [&] {
    // Not by the name of the process, which a sanitizer's own thread has too.
    const std::string status = own.thread_file("allsum-control", "status") +
                               own.thread_file("allsum-lane", "status") +
                               read_file(cat("/proc/", own.process().pid(), "/status"));
    const std::regex line("\nvoluntary_ctxt_switches:\\s*(\\d+)");
    long total = 0;
    for (std::sregex_iterator match(status.begin(), status.end(), line), end; match != end; ++match)
      total += std::stol((*match)[1]);
    return total;
  };
  wait_until("all its threads to sleep for a second", [&] {
    const long before = wakes();
    sleep_for(1);
    return before > 0 && wakes() == before;
  });

  ranks = join_own(own.address());
  feeder.signal(SIGKILL);
  feeder.wait();
  sleep_for(0.5);
  check_allreduce(*ranks);
  ranks.reset();
  CHECK(own.process().wait() == 0);
}

TEST_CASE("under allsum run a job outlives its whole pool, and takes that back") {
  Pool pool(2);
  std::deque<Process> hosts = run_on_hosts(pool, 3);
  for (Process& host : hosts) host.wait_for_output("reducers_in_use=5");
  pool[0].kill();
  pool[1].kill();
  for (Process& host : hosts) host.wait_for_output("reducers_in_use=3");
  pool[1].restart();
  hosts[0].wait_for_output("rejoins=1");
  hosts[0].signal(SIGUSR1);
  for (Process& host : hosts) {
    CHECK(host.wait() == 0);
    const std::string said = host.err();
    CHECK(std::ranges::count(said, '\n') == 3);  // the last is the gain
  }
}

TEST_CASE("ALLSUM_OWN_REDUCER=0 turns them off") {
  const Pool pool(1);
  std::deque<Process> hosts = run_on_hosts(pool, 2, {{"ALLSUM_OWN_REDUCER", "0"}});
  hosts[0].wait_for_output("calls=");
  hosts[0].signal(SIGUSR1);
  CHECK(hosts[0].wait() == 0);
  CHECK_THAT(hosts[0].out(), Has("reducers=1 ") && !Has("reducers=3"));
}

TEST_CASE("a reducer that is reached by two addresses counts once") {
  const Pool pool(1);
  const std::string port = pool.servers().substr(pool.servers().rfind(':'));
  const Warnings warnings;
  Ranks ranks = running_job(cat("localhost", port, ",127.0.0.1", port), 3);
  for (int rank = 0; rank < 3; ++rank) {
    const allsum_counters counters = ranks[rank].counters();
    CHECK(std::vector{counters.reducers, counters.reducers_in_use} == std::vector{1, 1});
    CHECK(counters.failovers == 0);
    CHECK(ranks[rank].reducer_counters(0).id == ranks[0].reducer_counters(0).id);
  }
  CHECK(warnings.all().empty());
}
