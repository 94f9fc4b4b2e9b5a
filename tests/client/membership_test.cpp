// What a rank says and how long it waits for its job and the other ranks, on a clock of the test's own.
#include "client/lib/core/membership.hpp"

#include <sys/wait.h>
#include <unistd.h>

#include <csignal>
#include <thread>

#include "tests/support/catch.hpp"

using namespace allsum;
using namespace std::chrono_literals;

namespace {

struct LoneRank : client::ControlIo {
  explicit LoneRank(std::vector<std::string> pool = {"r0:29600"})
      : settings{.job = "j", .world_size = 3, .reducers = std::move(pool), .join_timeout = 60s} {
    for (size_t source = 0; source < settings.reducers.size(); ++source)
      membership.on_addresses(source, {settings.reducers[source]});
  }

  client::CoreSettings settings;
  client::CommCounters counters;
  client::CallQueue call_queue{settings, {[](size_t) {}, [] {}}};
  client::Membership membership{settings, call_queue, counters, *this, {}};
  Time now{};
  std::vector<std::string> lines;
  proto::Message last_sent;
  proto::View view;  // these two of the last ViewAck
  proto::Cause cause;
  std::vector<proto::LaneId> opened;
  std::vector<bool> closed;

  void look_up(size_t /*source*/, const std::string& /*name*/, Duration /*max_age*/) override {}
  void dial(size_t /*reducer*/, const std::string& /*address*/, const std::string& /*secret*/) override {}
  void hang_up(size_t /*reducer*/) override {}
  void park(size_t /*reducer*/) override {}
  void close_parked(size_t /*reducer*/) override {}
  void send(size_t /*reducer*/, const proto::Message& message) override {
    last_sent = message;
    if (const auto* view_ack = std::get_if<proto::ViewAck>(&message))
      std::tie(view, cause) = std::tie(view_ack->view, view_ack->cause);
  }
  void open_lane(size_t reducer, const proto::Attach& attach) override {
    opened.push_back({static_cast<uint16_t>(reducer), attach.lane});
  }
  void reset_lanes(const std::vector<bool>& closing) override { closed = closing; }
  void log(LogLevel /*level*/, const std::string& line) override { lines.push_back(line); }

  void connect(size_t reducer) { membership.on_connected(reducer, reducer + 1); }
  // Every reducer connects, reports that all ranks have joined, and sends its Start.
  void start() {
    for (size_t reducer = 0; reducer < settings.reducers.size(); ++reducer) {
      connect(reducer);
      membership.on_message(reducer, proto::Report{});
    }
    membership.tick();
    start_view();
  }
  void start_view() {
    for (size_t reducer = 0; reducer < settings.reducers.size(); ++reducer)
      membership.on_message(reducer, proto::Start{.view = view, .job_incarnation = 1, .lanes = view.lanes});
  }
  void finish_opening() {
    for (const proto::LaneId lane : std::exchange(opened, {})) membership.on_lane_open(lane.reducer, 1ms);
    membership.tick();
  }

  void run_until(Time end, const std::function<void()>& news) {
    for (; now < end; now += 100ms) {
      membership.set_time(now);
      news();
      membership.tick();
    }
  }
  // While the first reducer repeats `report`.
  void run_until(Time end, const proto::Report& report) {
    run_until(end, [&] { membership.on_message(0, report); });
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
  CHECK_THAT(rank.call_queue.failure().text, Has("within 60 s"));
  CHECK(rank.call_queue.failure().reducer == 0);
}

TEST_CASE("a rank names those that it is waiting for by their labels") {
  LoneRank rank;
  rank.settings.labels = {{0, 8, 16}};
  rank.settings.job = "rank 1";
  rank.connect(0);
  rank.run_until(11s, proto::Report{.absent = {2}});
  REQUIRE(rank.lines.size() == 1);
  CHECK_THAT(rank.lines[0],
             Has("job \"rank 1\" did not start within 10 s: rank 16 did not join (rank 0 and rank 8 did)"));
}

TEST_CASE("the limit on joining is on time in which no rank arrives") {
  LoneRank rank;
  rank.connect(0);
  rank.run_until(50s, proto::Report{.absent = {1, 2}});
  rank.run_until(109s, proto::Report{.absent = {2}});
  CHECK_FALSE(rank.membership.has_ended());
  rank.run_until(111s, proto::Report{.absent = {2}});
  CHECK_THAT(rank.call_queue.failure().text, Has("rank 2 of 3 did not join"));
}

TEST_CASE("lanes may take any time to open while this rank's or another's make steps") {
  const bool steps_are_own = GENERATE(false, true);
  LoneRank rank;
  rank.start();
  proto::Report report;
  while (rank.now < 100s) {
    rank.run_until(rank.now + 4s, report);
    if (steps_are_own) rank.membership.on_lane_step();
    if (!steps_are_own) ++report.attached;
  }
  CHECK_FALSE(rank.membership.has_ended());
  CHECK(rank.counters.failovers == 0);
  rank.run_until(106s, report);
  CHECK_THAT(rank.lines.back(), Has("is out of use (no data connection from rank 0"));
}

TEST_CASE("a connection that was reset long ago does not make a later outage look like a death") {
  LoneRank rank({"r0:29600", "r1:29600"});
  rank.start();
  rank.finish_opening();
  const auto hear = [&](const proto::Report& second) {
    rank.membership.on_message(0, proto::Report{.closed = {2}});
    rank.membership.on_message(1, second);
  };
  rank.run_until(20s, [&] { hear({}); });
  CHECK(rank.lines.empty());  // nor does a job that has started warn of a late start
  rank.run_until(70s, [&] { hear({.silent = {2}, .unreachable = {2}}); });
  CHECK(rank.view.departed.empty());
  rank.run_until(72s, [&] { hear({.closed = {2}}); });
  CHECK_THAT(rank.cause.text, Has("lost rank 2: the process has ended"));
}

TEST_CASE("a new view closes only the lanes of the reducer that failed, and opens only those that it adds") {
  LoneRank rank({"r0:29600", "r1:29600", "r2:29600"});
  rank.start();
  rank.finish_opening();
  rank.membership.on_lane_lost(1, {proto::Status::kPoolLost, "reset"});
  CHECK(rank.closed == std::vector{false, true, false});
  rank.start_view();
  CHECK(rank.opened.empty());

  proto::View wider = rank.view;
  wider.lanes = 2;
  rank.membership.on_message(0, proto::NewView{wider});
  CHECK(rank.closed == std::vector{false, false, false});
  rank.start_view();
  CHECK((rank.opened == std::vector<proto::LaneId>{{0, 1}, {2, 1}}));
}

TEST_CASE("only a host that has been silent for the whole limit is named as lost") {
  LoneRank rank;
  rank.start();
  rank.finish_opening();
  rank.run_until(50s, proto::Report{.silent = {1}, .unreachable = {1}});
  rank.run_until(60s, proto::Report{.silent = {1, 2}, .unreachable = {1, 2}});
  CHECK_THAT(rank.cause.text, Has("lost rank 1: silent"));
  CHECK(rank.view.departed == proto::Ranks{1});
}

TEST_CASE("giving one silent rank up gives the next no more time") {
  LoneRank rank;
  rank.settings.world_size = 5;
  rank.start();
  rank.finish_opening();
  rank.run_until(500ms, proto::Report{.silent = {1}, .unreachable = {1}});
  rank.run_until(57s, proto::Report{.silent = {1, 2}, .unreachable = {1, 2}});
  CHECK(rank.view.departed == proto::Ranks{1, 2});
}

TEST_CASE("before the first call a silent joiner is given up, and a silent member is waited for") {
  LoneRank rank;
  rank.settings.first_joiner = 2;
  rank.start();
  rank.finish_opening();
  rank.run_until(1s, proto::Report{.silent = {1, 2}});
  CHECK(rank.view.departed == proto::Ranks{2});
  CHECK_THAT(rank.cause.text, Has("while the job changes"));
}

TEST_CASE("a rank that two reducers of many find stalled is named") {
  LoneRank rank({"r0:29600", "r1:29600", "r2:29600"});
  for (const size_t reducer : {0, 1, 2}) rank.connect(reducer);
  rank.run_until(1s, [&] {
    for (const size_t reducer : {0, 1}) rank.membership.on_message(reducer, proto::Report{.stalled = {2}});
    rank.membership.on_message(2, proto::Report{});
  });
  REQUIRE(rank.lines.size() == 1);
  CHECK_THAT(rank.lines[0], Has("no data gets through between rank 2 and the pool"));
}

TEST_CASE("a call that times out is named by its number, with the rank that has not made it") {
  LoneRank rank;
  rank.start();
  rank.finish_opening();
  rank.call_queue.post({.kind = proto::Kind::kBarrier}, nullptr, nullptr);
  rank.run_until(601s, proto::Report{.behind = {2}});
  const proto::Failure& failure = rank.call_queue.failure();
  CHECK(std::tie(failure.status, failure.ranks, failure.call) ==
        std::tuple(proto::Status::kTimedOut, proto::Ranks{2}, 1U));
}

TEST_CASE(
    "a rank that runs out of descriptors has the others blame it, and not the reducer that it dialled") {
  LoneRank rank({"r0:29600", "r1:29600"});
  rank.connect(0);
  rank.membership.on_disconnected(1, {proto::Status::kSystemError, "too many open files"});
  const auto& leave = std::get<proto::Leave>(rank.last_sent);
  CHECK(std::tie(leave.status, leave.ranks, leave.reducer) ==
        std::tuple(proto::Status::kPeerLost, proto::Ranks{0}, proto::kNoReducer));
}

#ifndef NDEBUG
TEST_CASE("a debug build aborts when a second thread uses an object") {
  LoneRank rank;
  rank.membership.tick();
  const pid_t child = fork();
  if (child == 0) {
    (void)std::signal(SIGABRT, SIG_DFL);
    std::thread([&] { rank.membership.tick(); }).join();
    _exit(0);
  }
  int status = 0;
  REQUIRE(waitpid(child, &status, 0) == child);
  CHECK((WIFSIGNALED(status) && WTERMSIG(status) == SIGABRT));
}
#endif
