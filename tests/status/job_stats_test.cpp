// A lane's and a job's statistics, with a clock that the test advances.
#include <cmath>
#include <cstring>
#include <limits>

#include "server/core/job.hpp"
#include "server/core/lane.hpp"
#include "server/core/lane_stats.hpp"
#include "tests/support/catch.hpp"

namespace allsum::server {
namespace {

using namespace std::chrono_literals;
using proto::Dtype;
using proto::Ranks;

constexpr size_t kRanks = 4;
constexpr float kInf = std::numeric_limits<float>::infinity();
Time test_time{};

struct LaneWithStats {
  explicit LaneWithStats(std::shared_ptr<JobStats> job = std::make_shared<JobStats>(kRanks))
      : job_stats(std::move(job)), stats(job_stats, traffic.calls, [] { return test_time; }) {
    for (size_t rank = 0; rank < kRanks; ++rank) lane.drop(rank);
  }

  void send(size_t rank, uint64_t call, float value = 1, proto::Form form = proto::Form::kInput) {
    proto::ChunkHeader header{.chunk = call,
                              .call = {.number = call, .count = 1, .dtype = Dtype::kFloat32},
                              .bytes = sizeof value,
                              .form = form,
                              .blocks = 1};
    seal(header, reinterpret_cast<const std::byte*>(&value));
    std::memcpy(lane.room(rank).data(), &header, sizeof header);
    std::memcpy(lane.room(rank).data() + sizeof header, &value, sizeof value);
    lane.received(rank, sizeof header + sizeof value);
    lane.advance();
  }
  void send_all(uint64_t call, const std::array<float, kRanks>& values) {
    for (size_t rank = 0; rank < kRanks; ++rank) send(rank, call, values[rank]);
  }
  proto::JobSnapshot read() const { return job_stats->read(test_time); }

  std::shared_ptr<JobStats> job_stats;
  TrafficCounters traffic;
  LaneStats stats;
  ReducerLane lane{{kRanks, 64, 4096}, traffic, &stats};
};

TEST_CASE("a wait goes to the last rank, from when half had arrived, and counts once for all lanes") {
  LaneWithStats one;
  LaneWithStats other(one.job_stats);
  one.job_stats->age(test_time);
  const auto both_get = [&](size_t rank, Duration later) {
    test_time += later;
    one.send(rank, 1);
    other.send(rank, 1);
  };
  both_get(0, 0s);
  both_get(3, 5s);
  both_get(1, 1s);

  const auto open = one.stats.open_chunk(one.lane.inputs());
  REQUIRE(open);
  CHECK(open->header.call.number == 1);
  CHECK(open->age == 6s);
  CHECK(open->awaited == Ranks{2});

  both_get(2, 2s);
  CHECK_FALSE(one.stats.open_chunk(one.lane.inputs()));
  for (size_t rank = 0; rank < kRanks; ++rank)
    CHECK(one.read().ranks[rank].waited_us == (rank == 2 ? 3e6 : 0));
  CHECK(one.read().ranks[2].recently_waited_us == 3e6);
  test_time += 1s;
  const std::vector<proto::LongWait> waits = one.read().ranks[2].long_waits;
  REQUIRE(waits.size() == 1);
  CHECK((waits[0].ended_ms_ago == 1000 && waits[0].ms == 3000));

  for (int second = 0; second < 45; ++second) one.job_stats->age(test_time += 1s);
  CHECK(one.read().ranks[2].recently_waited_us == 0);
  CHECK(one.read().ranks[2].long_waits.empty());
  CHECK(one.read().ranks[2].waited_us == 3e6);

  one.stats.publish();
  other.stats.publish();
  CHECK(one.traffic.calls + other.traffic.calls == 1);
  CHECK(one.read().state.result_bytes == 8);
}

TEST_CASE("ranks that have run ahead wait from when their chunk comes to the front") {
  LaneWithStats lane;
  for (const uint64_t call : {1, 2}) {
    for (const size_t rank : {0, 2, 3}) lane.send(rank, call);
  }
  for (const uint64_t call : {1, 2}) {
    test_time += 1s;
    lane.send(1, call);
  }
  CHECK(lane.read().ranks[1].waited_us == 2e6);
}

TEST_CASE("losing a reducer counts as a failover, and more lanes do not") {
  struct FakeIo : ControlIo, Peer {
    uint64_t sessions = 0;
    uint64_t open_session(const Grant&, const std::shared_ptr<JobStats>&) override { return ++sessions; }
    void widen_session(uint64_t, const Grant&) override {}
    void retire_session(uint64_t) override {}
    uint32_t attached(uint64_t) const override { return 0; }
    proto::Ranks awaited(uint64_t, uint64_t) override { return {}; }
    void log(LogLevel, const std::string&) override {}
    void send(const proto::Message&) override {}
    void hang_up() override {}
    std::string address() const override { return {}; }
    bool encrypted() const override { return false; }
    bool host_answers() const override { return true; }
  } io;
  const proto::Join join{.rank_incarnation = 1, .world_size = 1};
  Budget budget({});
  Job job(io, budget, 2, join, {});
  job.add_member(io, join, test_time);
  const auto enter = [&job](const proto::View& view) {
    job.on_message(0, proto::ViewAck{.view = view}, test_time);
  };
  enter({{{1}, {2}}});
  enter(job.view().merged({.lanes = 2}));
  CHECK((io.sessions == 1 && job.view_changes() == 0));
  enter(job.view().toggled(1));
  CHECK((io.sessions == 1 && job.view_changes() == 1));
}

TEST_CASE("the first NaN or Inf is traced to its ranks") {
  LaneWithStats lane;
  lane.send_all(1, {1, 2, 3, 4});
  CHECK(lane.read().state.first_non_finite.call == 0);

  SECTION("whichever lane reports first, and not forgotten when all ranks follow") {
    LaneWithStats slower(lane.job_stats);
    lane.send_all(5, {1, 2, NAN, 4});
    lane.send_all(6, {NAN, NAN, NAN, NAN});
    slower.send_all(3, {1, -kInf, 3, 4});
    slower.send_all(3, {1, 2, 3, NAN});
    const proto::JobState state = lane.read().state;
    CHECK(state.first_non_finite.call == 3);
    CHECK(state.first_non_finite.ranks == Ranks{1, 3});
    CHECK(state.latest_non_finite.call == 5);
    CHECK(state.latest_non_finite.ranks == Ranks{2});
  }
  SECTION("no rank is blamed for a sum that overflows") {
    lane.send_all(2, {3e38F, 3e38F, 1, 1});
    CHECK(lane.read().state.first_non_finite.call == 2);
    CHECK(lane.read().state.first_non_finite.ranks.empty());
  }
  SECTION("nor for replaying a sum") {
    for (size_t rank = 0; rank < 3; ++rank) lane.send(rank, 2);
    lane.send(3, 2, NAN, proto::Form::kResult);
    CHECK(lane.read().state.first_non_finite.call == 0);
  }
}

}  // namespace
}  // namespace allsum::server
