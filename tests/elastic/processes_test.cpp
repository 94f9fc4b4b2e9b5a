// Processes that are killed, stopped, told to leave and added, while the others sum.
#include <csignal>
#include <random>
#include <set>

#include "common/base/text.hpp"
#include "tests/hosts/hosts.hpp"
#include "tests/support/catch.hpp"

using namespace allsum;
using namespace allsum::test;

namespace {

// Worker n has the id 2^n, so a sum of ids says who is in a generation.
class ElasticJob {
 public:
  explicit ElasticJob(std::string_view placement, size_t count = 20'000, Environment settings = {})
      : count_(count), settings_(CombiningJob::with_shared_memory(std::move(settings))) {
    for (const char host : placement) start(host, static_cast<int>(placement.size()));
    wait_for_members();
  }

  Process& operator[](size_t worker) { return workers_[worker]; }
  std::vector<size_t> members() const {
    std::vector<size_t> all;
    for (size_t worker = 0; worker < workers_.size(); ++worker) {
      if ((ids_ >> worker & 1) != 0) all.push_back(worker);
    }
    return all;
  }

  void add(char host) { start(host, 0); }
  void remove(size_t worker, int signal = SIGKILL) {
    workers_[worker].signal(signal);
    ids_ &= ~(uint64_t{1} << worker);
  }

  // Until the latest generation of each member has just the members, and has made a sum.
  void wait_for_members() {
    for (const size_t worker : members()) {
      wait_until(cat("worker ", worker, " to sum with the ids ", ids_), [&] {
        if (!workers_[worker].running()) throw std::runtime_error(output_of(worker));
        return last_line_of(worker).find(cat(" ids=", ids_, " ")) != std::string::npos;
      });
    }
  }

  // Checks that the members have kept their order, and end with one state.
  void stop() {
    wait_for_members();
    workers_[members().front()].signal(SIGUSR1);
    std::set<std::string> states;
    for (int rank = 0; const size_t worker : members()) {
      const int status = workers_[worker].wait();
      CAPTURE(output_of(worker));
      REQUIRE(status == 0);
      const std::string line = last_line_of(worker);
      CHECK_THAT(line, Has(cat(" rank=", rank++, " world_size=", members().size(), " ids=", ids_, " ")));
      states.insert(line.substr(line.find("sums=")));
    }
    CHECK(states.size() == 1);
  }

 private:
  void start(char host, int world_size) {
    Environment environment = settings_;
    environment.insert({{"ALLSUM_SERVERS", pool_.servers()}, {"ALLSUM_JOB", job_}, {"NCCL_HOSTID", {host}}});
    const uint64_t id = uint64_t{1} << workers_.size();
    std::vector<std::string> command = {built("bin/elastic-worker"), cat(id), cat(count_)};
    if (world_size == 0) command.emplace_back("join");
    if (world_size > 0) environment.insert({{"RANK", cat(workers_.size())}, {"WORLD_SIZE", cat(world_size)}});
    workers_.emplace_back(command, environment);
    ids_ |= id;
  }

  std::string output_of(size_t worker) const { return workers_[worker].out() + workers_[worker].err(); }
  std::string last_line_of(size_t worker) const {
    const std::string out = "\n" + workers_[worker].out();
    return out.substr(out.rfind('\n', out.size() - 2) + 1);
  }

  size_t count_;
  Environment settings_;
  Pool pool_{2};
  std::string job_ = unique_job();
  std::deque<Process> workers_;
  uint64_t ids_ = 0;
};

}  // namespace

TEST_CASE("the survivors of rank 0 agree on their calls and sum again") {
  const std::string placement = GENERATE("abcde", "aabbc", "aaaaa");
  CAPTURE(placement);
  ElasticJob job(placement, 200'000);
  job.remove(0);
  job.stop();
}

TEST_CASE("a stopped rank does not keep the others from settling, and gets an error when it returns") {
  const std::string placement = GENERATE("abcd", "aabb", "aaaa");
  CAPTURE(placement);
  ElasticJob job(placement, 1000, kShortSilence);
  job.remove(3, SIGSTOP);
  job.remove(0);
  job.wait_for_members();
  job[3].signal(SIGCONT);
  CHECK(job[3].wait() == 3);
  CHECK_THAT(job[3].err(), Has("peer lost") && Has("have given rank 3 up"));
  job.stop();
}

TEST_CASE("a job goes on down to one rank, and grows again") {
  const std::string placement = GENERATE("abc", "aab", "aaa");
  CAPTURE(placement);
  ElasticJob job(placement);
  job.remove(0);
  job.remove(1);
  job.wait_for_members();
  for (const char host : placement) {
    job.add(host);
    job.wait_for_members();
  }
  job.stop();
}

TEST_CASE("a rank leaves and another joins with no failed call") {
  const std::string placement = GENERATE("abc", "aab", "aaa");
  CAPTURE(placement);
  ElasticJob job(placement);
  job.remove(0, SIGTERM);
  job.add('a');
  job.stop();
  CHECK(job[0].wait() == 0);
  for (size_t worker = 0; worker < 4; ++worker) {
    CHECK_THAT(job[worker].out(), !Has("lost_at"));
    CHECK(job[worker].err().empty());
  }
}

TEST_CASE("ranks are killed and added at any moment, even during a change") {
  const std::string placement = GENERATE("abcdef", "aabbcc", "aaaaaa");
  CAPTURE(placement);
  std::mt19937 random(std::hash<std::string>()(placement));
  ElasticJob job(placement, 1 + random() % 150'000);
  for (int round = 0; round < 2; ++round) {
    // Before the joiner, which is last, so that some member always has the state.
    std::vector<size_t> victims = job.members();
    std::ranges::shuffle(victims, random);
    job.add(placement[random() % placement.size()]);
    job.remove(victims[0], random() % 4 == 0 ? SIGTERM : SIGKILL);
    sleep_for(static_cast<double>(random() % 1300) / 1000);
    job.remove(victims[1]);
    job.wait_for_members();
    job.add(placement[random() % placement.size()]);
    job.wait_for_members();
  }
  job.stop();
}
