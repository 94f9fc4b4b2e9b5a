// What the status and the metrics show of a job whose ranks change.
#include <nlohmann/json.hpp>

#include "client/cli/status/summary.hpp"
#include "common/base/text.hpp"
#include "proto/current_jobs.hpp"
#include "server/core/metrics.hpp"
#include "tests/support/catch.hpp"

namespace allsum {
namespace {

using proto::JobState;
using Names = std::vector<std::string>;

JobState started(uint32_t generation, uint16_t ranks, const proto::Ranks& departed = {}) {
  return {.job = "j/0.0/0",
          .job_incarnation = 100 + generation,
          .world_size = ranks,
          .generation = generation,
          .open_as = "j",
          .departed = departed};
}

JobState forming(uint32_t generation, uint16_t ranks) {
  return {.job = "j/0.0/0", .world_size = ranks, .absent = {0}, .generation = generation, .open_as = "j"};
}

JobState rail(uint32_t generation, int nonce) {
  return {.job = cat("j/0.0/0/", nonce, "/rail-0"),
          .job_incarnation = 7,
          .world_size = 2,
          .generation = generation};
}

JobState party(int id, uint16_t ranks, const std::string& job = "j") {
  return {.job = cat(job, "/joining/", id),
          .job_incarnation = 9,
          .world_size = ranks,
          .open_as = job,
          .is_joiner = true};
}

proto::Snapshot snapshot_of(const std::vector<JobState>& jobs, uint64_t uptime_ms = 0) {
  proto::Snapshot snapshot{{.uptime_ms = uptime_ms}};
  for (JobState job : jobs) {
    job.launch = "j";
    snapshot.jobs.push_back({job});
    for (int rank = 0; rank < job.world_size; ++rank)
      snapshot.jobs.back().ranks.push_back({.global_rank = rank});
  }
  return snapshot;
}

// Of two reducers that both hold these.
cli::PoolSummary summary_of(const std::vector<JobState>& jobs) {
  const std::vector<cli::StatusReply> replies(2, {.snapshot = snapshot_of(jobs)});
  return cli::summarize(replies, replies);
}

Names shown(const std::vector<JobState>& jobs) {
  Names names;
  const std::vector<bool> hidden = proto::find_hidden(jobs);
  for (size_t index = 0; index < jobs.size(); ++index) {
    if (!hidden[index]) names.push_back(cat(jobs[index].job, "@", jobs[index].generation));
  }
  std::ranges::sort(names, {}, [](const std::string& name) { return std::pair(name.size(), name); });
  return names;
}

TEST_CASE("the status shows a job's newest generation that has started") {
  CHECK(shown({started(3, 5, {2}), forming(4, 4)}) == Names{"j/0.0/0@3"});
  CHECK(shown({started(3, 5, {2}), started(4, 4)}) == Names{"j/0.0/0@4"});
  CHECK(shown({started(4, 6), started(3, 5)}) == Names{"j/0.0/0@4"});
  CHECK(shown({started(0, 5, {2}), started(9, 4, {1})}) == Names{"j/0.0/0@9"});
  CHECK(shown({started(4, 6, {5}), started(4, 5), forming(4, 6)}) == Names{"j/0.0/0@4"});
  CHECK(shown({started(3, 5), rail(3, 11), started(4, 4), rail(4, 22)}) ==
        Names{"j/0.0/0@4", "j/0.0/0/22/rail-0@4"});
}

TEST_CASE("what is left of an old job does not hide its relaunch") {
  CHECK(shown({started(3, 5, {2}), forming(0, 5)}) == Names{"j/0.0/0@0", "j/0.0/0@3"});
  CHECK(shown({started(3, 5, {2}), started(0, 5)}) == Names{"j/0.0/0@0", "j/0.0/0@3"});
}

TEST_CASE("the status names who has departed, and counts who waits to join") {
  const cli::PoolSummary summary =
      summary_of({started(3, 5, {2}), party(1, 1), party(2, 2), party(3, 1, "typo")});
  const std::string text = to_text(summary);
  CHECK_THAT(text, Has("job \"j\": running, generation 3, 5 ranks"));
  CHECK_THAT(text, Has("\n  departed: rank 2\n  waiting to join: 3\n"));
  CHECK_THAT(text, Has("job \"typo\": not seen on this pool\n  waiting to join: 1\n"));
  const nlohmann::json jobs = nlohmann::json::parse(to_json(summary))["jobs"];
  REQUIRE(jobs.size() == 2);
  CHECK((jobs[0]["generation"] == 3 && jobs[0]["joiners"] == 3 && jobs[0]["join_name"] == "j"));
  CHECK(jobs[0]["departed"].dump() == "[2]");
  CHECK((jobs[0]["is_joiner"] == false && jobs[1]["is_joiner"] == true));
}

TEST_CASE("a new generation has a rate in its first report") {
  JobState next = started(1, 4);
  next.calls = 10;
  next.result_bytes = 4000;
  const std::vector<cli::StatusReply> before = {{.snapshot = snapshot_of({started(0, 5)}, 1000)}};
  const std::vector<cli::StatusReply> after = {{.snapshot = snapshot_of({next}, 3000)}};
  const cli::JobSummary job = cli::summarize(before, after).jobs.at(0);
  CHECK((job.calls_per_second == 5 && job.bytes_per_second == 2000));
}

TEST_CASE("the metrics keep one series for a job and each rail through its generations") {
  const std::string page = server::prometheus_text(
      snapshot_of({started(4, 4), started(3, 5, {2}), forming(5, 6), rail(4, 22), rail(3, 11), party(1, 2)}));
  CHECK_THAT(page, Has("gauge\nallsum_job_generation{name=\"j\",group=\"j/0.0/0\"} 4\n"
                       "allsum_job_generation{name=\"j\",group=\"j/0.0/0/rail-0\"} 4\n#"));
  CHECK_THAT(page, Has("allsum_job_world_size{name=\"j\",group=\"j/0.0/0\"} 4\n"));
  CHECK_THAT(page, Has("allsum_job_joiners{name=\"j\",group=\"j/0.0/0\"} 2\n"));
}

}  // namespace
}  // namespace allsum
