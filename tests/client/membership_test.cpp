// What a rank says while it waits for its job to start, on a clock of the test's own.
#include "client/core/membership.hpp"

#include "tests/support/catch.hpp"

using namespace allsum;
using namespace std::chrono_literals;

namespace {

struct LoneRank : client::Transport {
  client::Settings settings{.job = "j", .world_size = 3, .reducers = {"r0:29600"}, .join_timeout = 60s};
  client::Counters counters{1};
  client::Ledger ledger{settings, {[](size_t) {}, [] {}}};
  client::Membership membership{settings, ledger, counters, *this, {}};
  proto::Time now{};
  std::vector<std::string> lines;

  void dial(size_t /*reducer*/) override {}
  void hang_up(size_t /*reducer*/) override {}
  void send(size_t /*reducer*/, const proto::Message& /*message*/) override {}
  void open_lanes(std::span<const client::LanePlan> /*lanes*/) override {}
  void close_lanes() override {}
  void log(client::Level /*level*/, const std::string& line) override { lines.push_back(line); }

  void run_until(proto::Time end, const std::function<void()>& news) {
    for (; now < end; now += 100ms) {
      membership.set_time(now);
      news();
      membership.tick();
    }
  }
};

}  // namespace

TEST_CASE("a rank that reaches no reducer says so once, long before it gives up") {
  LoneRank rank;
  const auto refuse = [&] { rank.membership.on_disconnected(0, {proto::Status::kPoolLost, "no such host"}); };
  rank.run_until(9s, refuse);
  CHECK(rank.lines.empty());
  rank.run_until(59s, refuse);
  CHECK(rank.lines ==
        std::vector<std::string>{"job \"j\" did not start within 10 s: no reducer could serve all ranks; "
                                 "r0:29600: no such host; waiting for up to 60 s"});
  CHECK_FALSE(rank.membership.has_ended());
  rank.run_until(61s, refuse);
  CHECK_THAT(rank.ledger.failure().text, Has("within 60 s"));
}

TEST_CASE("a rank names those that it is waiting for") {
  LoneRank rank;
  rank.membership.on_connected(0);
  rank.run_until(11s, [&] { rank.membership.on_message(0, proto::Report{.absent = {2}}); });
  REQUIRE(rank.lines.size() == 1);
  CHECK_THAT(rank.lines[0], Has("rank 2 of 3 did not join"));
}

TEST_CASE("a job that has started gives no warning") {
  LoneRank rank;
  rank.membership.on_connected(0);
  rank.membership.on_message(0, proto::Start{.view = proto::View(1), .cohort = 1, .lanes = 1});
  rank.membership.on_lanes_open(1ms);
  rank.run_until(11s, [&] { rank.membership.on_message(0, proto::Report{}); });
  CHECK(rank.membership.has_started());
  CHECK(rank.lines.empty());
}
