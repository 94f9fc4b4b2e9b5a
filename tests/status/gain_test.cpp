// From one rank's measurements to the sentence that users read.
#include "client/cli/status/gain.hpp"

#include "client/cli/launch/run_usage.hpp"
#include "client/lib/core/pace.hpp"
#include "common/base/text.hpp"
#include "tests/support/catch.hpp"

namespace allsum {
namespace {

using namespace std::chrono_literals;
using client::PaceEvidence;

constexpr uint64_t kBytes = 125'000'000;  // a gigabit

// A second in which 8 hosts all-reduce kBytes. Each host's own reducer takes `own` chunks, and each of the
// pool's `each`.
PaceEvidence second_of(size_t pool, uint64_t each, std::optional<uint64_t> own) {
  PaceEvidence evidence{{kBytes, 2 * kBytes, 1s, 1s, 1ms}, {}, 8, 8};
  const uint64_t all = pool * each + 8 * own.value_or(0);
  for (size_t index = 0; index < pool + (own ? 8 : 0); ++index) {
    const uint64_t chunks = index < pool ? each : *own;
    const uint64_t bytes = kBytes * chunks / all;
    evidence.reducers.push_back(
        {cat("r", index), index >= pool, index == pool, bytes, bytes, {chunks, chunks * 2ms}});
  }
  return evidence;
}

std::string sentence_for(const PaceEvidence& evidence) {
  return describe(cli::estimate_gain(client::judge_pace(evidence)).value());
}

// The figures are those of the model in docs/planning.md.
TEST_CASE("the pace and the gain follow the size of the pool") {
  CHECK(sentence_for(second_of(8, 100, 0)) ==
        "calls reached 1.0 Gbit/s, paced by the workers' links; about 1.75 times as fast as the best ring on "
        "such links (an estimate)");
  CHECK_THAT(sentence_for(second_of(0, 0, 100)), Has("the workers' links; about 1.00 times"));
  CHECK_THAT(sentence_for(second_of(4, 140, 40)), Has("the pool; about 1.38 times"));
  PaceEvidence without_trials = second_of(8, 100, 0);
  without_trials.balances = false;
  CHECK_THAT(sentence_for(without_trials), Has("the workers' links or the pool; at most"));
  CHECK_THAT(sentence_for(second_of(8, 100, {})), Has("the workers' links or the pool; at most 1.75 times"));
}

TEST_CASE("where the links are not full, the cause is named and the gain is only a bound") {
  PaceEvidence evidence = second_of(4, 140, 40);
  std::string cause;
  SECTION("a reducer at which chunks queue") {
    evidence.reducers[2].answers.waited *= 5;
    cause = "reducer r2";
  }
  SECTION("a reducer that has been given less") {
    evidence.reducers[3].answers = {40, 80ms};
    cause = "reducer r3";
  }
  SECTION("a reducer's CPU") {
    evidence.reducers[1].cpu = 900ms;
    cause = "the CPU of reducer r1";
  }
  SECTION("this rank's CPU") {
    evidence.cpu_load = 0.9;
    cause = "the workers' CPU";
  }
  CHECK_THAT(sentence_for(evidence), Has("paced by " + cause + "; at most 1.38 times"));
}

TEST_CASE("a slow reducer that the pool can spare does not set the pace") {
  PaceEvidence evidence = second_of(20, 100, 0);
  evidence.reducers[3].answers = {10, 20ms};
  CHECK_THAT(sentence_for(evidence), Has("paced by the workers' links"));
}

TEST_CASE("a straggler lowers the rate, and a ring would wait for it too") {
  PaceEvidence evidence = second_of(8, 100, 0);
  evidence.calls.late = 3s;
  CHECK_THAT(sentence_for(evidence), Has("250 Mbit/s, paced by a straggler; about 1.19 times"));
  evidence.round_trip = 50ms;
  CHECK_THAT(sentence_for(evidence), Has("250 Mbit/s, paced by the waits for"));
}

TEST_CASE("small calls and jobs on one host get no estimate") {
  PaceEvidence evidence = second_of(8, 100, 0);
  SECTION("small calls") { evidence.calls.lead_in = 800ms; }
  SECTION("one host") { evidence.hosts = 1; }
  CHECK_THAT(sentence_for(evidence), Has("no estimate against a ring"));
}

TEST_CASE("a host's rails add up to its rate") {
  const std::vector<proto::Usage> rails(8, client::judge_pace(second_of(8, 100, 0)));
  CHECK_THAT(describe(cli::estimate_gain(cli::usage_of_host(rails)).value()),
             Has("8.0 Gbit/s, paced by the workers' links; about 1.75 times"));
}

TEST_CASE("the processes of a restart do not add to the rate") {
  cli::RunUsage run;
  for (uint64_t process = 0; process < 6; ++process)
    run.hear(process, client::judge_pace(second_of(8, 100, 0)), process / 2 * 10s + process * 1ms);
  CHECK_THAT(describe(cli::estimate_gain(run.total()).value()), Has("2.0 Gbit/s"));
}

TEST_CASE("the meter tells a late rank from a transfer, and counts a shared moment once") {
  client::CallMeter one;
  client::CallMeter other;
  const Time start = 1000h;
  one.on_answered({100, 2}, 0, 2, start, start + 320ms);
  other.on_answered({50, 1}, 1, 1, start + 310ms, start + 325ms);
  one.on_answered({100, 2}, 1, 2, start, start + 400ms);
  const client::CallMeter::Reading reading = one.take();
  CHECK((reading.bytes == 200 && reading.ring_passes_bytes == 400));
  CHECK((reading.late == 300ms && reading.in_flight == 100ms));
  CHECK(reading.moving + other.take().moving == 100ms);
  CHECK(one.take().bytes == 0);
}

}  // namespace
}  // namespace allsum
