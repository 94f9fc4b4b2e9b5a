// What the status and the metrics make of a launch with several groups: two hosts of four ranks under hybrid
// sharding, whose rank 5 is the trouble.
#include <nlohmann/json.hpp>

#include "client/cli/status/summary.hpp"
#include "common/base/text.hpp"
#include "server/core/metrics.hpp"
#include "tests/support/catch.hpp"

namespace allsum {
namespace {

constexpr uint64_t kSecond = 1'000'000;

struct ShardedLaunch {
  ShardedLaunch() {
    add("world", {0, 1, 2, 3, 4, 5, 6, 7});
    for (int rank = 0; rank < 4; ++rank) add(cat("replicas-", rank), {rank, rank + 4});
  }

  proto::JobSnapshot& add(const std::string& name, const std::vector<int>& ranks) {
    proto::JobSnapshot& group = snapshot.jobs.emplace_back();
    group.state = {.job = "run/" + name,
                   .job_incarnation = 1,
                   .world_size = static_cast<uint16_t>(ranks.size()),
                   .recent_ms = 10'000,
                   .launch = "run"};
    for (const int rank : ranks)
      group.ranks.push_back({.address = cat("h", rank / 4, ":1"),
                             .global_rank = rank,
                             .host = 1 + static_cast<uint64_t>(rank / 4)});
    return group;
  }
  proto::RankState& in_world(int rank) { return snapshot.jobs[0].ranks[rank]; }
  std::span<proto::JobSnapshot> replicas() { return std::span(snapshot.jobs).subspan(1, 4); }
  cli::PoolSummary summary() const {
    const std::vector<cli::StatusReply> replies = {{.snapshot = snapshot}};
    return cli::summarize(replies, replies);
  }

  proto::Snapshot snapshot;
};

TEST_CASE("a launch is one job, with its groups beneath") {
  const cli::PoolSummary summary = ShardedLaunch().summary();
  CHECK_THAT(to_text(summary), Has("job \"run\": running, 8 ranks"));
  CHECK_THAT(to_text(summary), Has("\n  1,5    running  0      0.0      0.000   replicas-1\n"));
  const nlohmann::json jobs = nlohmann::json::parse(to_json(summary))["jobs"];
  REQUIRE(jobs.size() == 1);
  REQUIRE(jobs[0]["groups"].size() == 5);
  CHECK((jobs[0]["ranks"][5]["host"] == "h1" && jobs[0]["groups"][2]["ranks"][1]["rank"] == 5));
}

TEST_CASE("the ranks that wait for the straggler, and pass its NaN on, are not blamed") {
  ShardedLaunch launch;
  for (uint64_t later = 0; proto::JobSnapshot& group : launch.replicas()) {
    group.ranks[1].waited_us = group.ranks[1].recently_waited_us = 4 * kSecond - later;
    group.state.first_non_finite = {3, {1}, 50 * kSecond + (later += 1000)};
  }
  std::string where = "replicas-0";
  SECTION("where the shards meet on their host") {
    launch.in_world(5).recently_held_up_us = 3 * kSecond;
    launch.in_world(5).observations = {
        .process = 1, .held_up_us = 3 * kSecond, .first_non_finite = {7, {}, 50 * kSecond}};
    launch.in_world(6).observations = {.process = 2, .first_non_finite = {7, {}, 51 * kSecond}};
    launch.in_world(0).observations = {.process = 3,
                                       .first_non_finite = {7, {}, 49 * kSecond}};  // by a slow clock
  }
  SECTION("where they meet at the reducers") {
    proto::JobSnapshot& shards = launch.add(where = "shards-1", {4, 5, 6, 7});
    shards.ranks[1].waited_us = shards.ranks[1].recently_waited_us = 3 * kSecond;
    shards.state.first_non_finite = {9, {1}, 50 * kSecond};
  }
  const std::string text = to_text(launch.summary());
  CHECK_THAT(text, Has("straggler: rank 5 (h1)"));
  CHECK_THAT(text, Has(" of " + where + ", from rank 5 (h1)\n"));
  const std::string page = server::prometheus_text(launch.snapshot);
  CHECK_THAT(page, Has("gauge\nallsum_rank_first_non_finite_time_seconds{name=\"run\",group=\"run/" + where +
                       "\",rank=\"5\"} 50.00"));
  CHECK_THAT(page, Has("rank=\"5\"} 3.000000\n"));
}

TEST_CASE("a rail's carrier is not blamed for its host, and its pieces are not taken for calls") {
  ShardedLaunch launch;
  proto::JobSnapshot& rail = launch.add("world/77/rail-2", {2, 6});
  rail.state.first_non_finite = {2, {1}, 50 * kSecond};
  rail.state.open_ms = 2000;
  rail.state.awaited = {1};
  launch.in_world(5).observations = {.process = 1, .first_non_finite = {9, {}, 50 * kSecond}};
  CHECK_THAT(to_text(launch.summary()), Has("first NaN or Inf: call 9 of world, from rank 5 (h1)"));
  CHECK_THAT(server::prometheus_text(launch.snapshot), !Has("allsum_rank_awaited{"));
}

TEST_CASE("a call waits for the rank that is in no call itself") {
  ShardedLaunch launch;
  for (uint64_t ms = 9000; proto::JobSnapshot& group : launch.replicas()) {
    group.state.open_call = 4;
    group.state.open_call_text = "a sum";
    group.state.open_ms = --ms;
    group.state.awaited = {1};
  }
  for (const int rank : {4, 6, 7})
    launch.in_world(rank).observations = {.process = 1, .has_call_on_host = true};
  CHECK_THAT(to_text(launch.summary()), Has("call 4 of replicas-1, a sum, has waited 8 s for rank 5 (h1)\n"));
}

TEST_CASE("a rank that has not joined its group is not given another rank's number") {
  ShardedLaunch launch;
  proto::JobSnapshot& group = launch.add("late", {2, -1});
  group.state.job_incarnation = 0;
  group.state.absent = {1};
  const std::string text = to_text(launch.summary());
  CHECK_THAT(text, Has("  2 and 1 not joined  forming"));
  CHECK_THAT(text, !Has("not joined: rank"));
}

}  // namespace
}  // namespace allsum
