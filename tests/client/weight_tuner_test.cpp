// The Pacer and the WeightTuner, against a model of links in place of a clock and a network.
#include "client/lib/core/weight_tuner.hpp"

#include <algorithm>
#include <deque>
#include <map>
#include <numeric>
#include <random>

#include "client/lib/core/call_queue.hpp"
#include "client/lib/core/pacer.hpp"
#include "tests/support/catch.hpp"

using namespace allsum;
using namespace allsum::client;
using namespace std::chrono_literals;

namespace {

// Capacities are in parts of a worker's link. All that is in flight queues at the bottleneck.
struct PoolModel {
  explicit PoolModel(std::vector<double> links) : capacities(std::move(links)) {
    for (size_t i = 0; i < capacities.size(); ++i) addresses[i] = "r" + std::to_string(i);
  }

  double share(size_t i) const {
    const proto::Weights& weights = tuner.weights();
    return weights[i] / std::accumulate(weights.begin(), weights.end(), 0.0);
  }

  double rate() const {
    double most = 1;
    for (size_t i = 0; i < capacities.size(); ++i) most = std::min(most, capacities[i] / share(i));
    return most;
  }

  // The mean rate, as a part of the best possible.
  double run(Duration time) {
    double total = 0;
    for (int64_t step = 0; step < time / 200ms; ++step) {
      total += rate();
      RateSample sample{.time = 200ms};
      const double noise = std::uniform_real_distribution(0.97, 1.03)(random);
      for (size_t i = 0; i < capacities.size(); ++i) {
        const bool queues = capacities[i] / share(i) < rate() * 1.0001 || i == far_away;
        sample.reducers.push_back(
            {static_cast<uint64_t>(1e8 * rate() * share(i) * noise), 10, queues ? 200ms : 20ms});
      }
      const proto::Weights before = tuner.weights();
      tuner.on_sample(sample, now += 200ms);
      changes += tuner.weights() != before ? 1 : 0;
    }
    const double best = std::min(1.0, std::accumulate(capacities.begin(), capacities.end(), 0.0));
    return total / static_cast<double>(time / 200ms) / best;
  }

  std::vector<double> capacities;
  size_t far_away = SIZE_MAX;  // answers late, whatever its share
  std::vector<std::string> addresses{capacities.size()};
  std::string log;
  WeightTuner tuner{addresses, [this](LogLevel, const std::string& line) { log += line + "\n"; }};
  std::mt19937 random{1};
  Time now{};
  int changes = 0;
};

}  // namespace

TEST_CASE("an even pool is left alone") {
  PoolModel pool(std::vector<double>(4, GENERATE(0.1, 0.3)));
  pool.run(10min);
  CHECK(pool.changes == 0);
  CHECK(pool.log.empty());
}

TEST_CASE("a slow reducer is named, gets a share that it can carry, and gets it back when it recovers") {
  PoolModel pool({0.15, 0.15, GENERATE(0.004, 0.015, 0.07), 0.15, 0.15});
  pool.run(3s);
  CHECK(pool.run(10min) > 0.95);
  CHECK_THAT(pool.log, Catch::Matchers::StartsWith("reducer r2 is slow"));
  CHECK_THAT(pool.log, !Has("r0"));

  pool.changes = 0;
  pool.run(60min);
  CHECK(pool.changes < 100);

  pool.capacities[2] = 0.15;
  pool.run(6min);
  CHECK(pool.tuner.weights() == proto::Weights(5, proto::kFullWeight));
  CHECK_THAT(pool.log, Catch::Matchers::EndsWith("reducer r2 gets a full share again\n"));
}

TEST_CASE("uneven pools come near their best") {
  std::mt19937 random(2);
  for (int run = 0; run < 60; ++run) {
    std::vector<double> links(2 + random() % 10);
    for (double& link : links) link = std::array{0.01, 0.05, 0.2, 0.2}[random() % 4];
    PoolModel pool(links);
    pool.run(2min);
    CAPTURE(links, pool.log);
    CHECK(pool.run(2min) > 0.8);
  }
}

TEST_CASE("a reducer that only looks slow keeps its share, and is tried ever more rarely") {
  PoolModel pool(std::vector<double>(4, 0.3));
  pool.far_away = 1;
  CHECK(pool.run(30min) > 0.99);
  CHECK(pool.changes < 80);
  CHECK(pool.log.empty());
}

TEST_CASE("a slow reducer is found on a link so fast that a whole call is in flight at once") {
  constexpr double kLink = 12.5e9;
  const size_t call_bytes = GENERATE(12 << 20, 25 << 20);
  const std::vector<double> rates{kLink / 4, kLink / 4, kLink / 40, kLink / 4, kLink / 4};
  const CoreSettings settings{
      .world_size = 4, .reducers = {"r0", "r1", "r2", "r3", "r4"}, .chunk_bytes = 64 << 10, .window = 256};
  std::string log;
  WeightTuner tuner(settings.reducers, [&](LogLevel, const std::string& line) { log += line + "\n"; });
  CallQueue call_queue(settings, {[](size_t) {}, [] {}});
  const std::vector<std::byte> buffer(call_bytes);

  proto::Weights weights;
  Time now{};
  Duration last_call{};
  while (now < 2s) {
    if (const auto sample = call_queue.take_sample()) tuner.on_sample(*sample, now);
    if (weights != tuner.weights()) {
      weights = tuner.weights();
      std::vector<proto::Schedule::Target> pool;
      for (const uint8_t weight : weights) pool.push_back({1, weight});
      call_queue.resume(call_queue.progress().first_missing, proto::Schedule(pool, settings.world_size),
                        100us);
    }
    const Time start = now;
    std::multimap<Time, uint64_t> answers;
    std::vector<Time> busy_until(rates.size());
    Time link_busy_until{};
    std::vector<uint64_t> answered;
    call_queue.post({.count = call_bytes}, buffer.data(), const_cast<std::byte*>(buffer.data()));
    for (;;) {
      std::vector<ChunkTask> tasks;
      call_queue.exchange(0, answered, tasks, now);
      for (const ChunkTask& task : tasks) {
        const auto time_at = [&](double rate) { return Duration(int64_t(task.header.bytes / rate * 1e9)); };
        link_busy_until = std::max(link_busy_until, now) + time_at(kLink);
        busy_until[task.lane] = std::max(busy_until[task.lane], link_busy_until) + time_at(rates[task.lane]);
        answers.emplace(busy_until[task.lane] + 100us, task.header.chunk);
      }
      if (answers.empty()) break;
      const auto answer = answers.extract(answers.begin());
      now = answer.key();
      answered = {answer.mapped()};
    }
    last_call = now - start;
  }
  CHECK_THAT(log, Catch::Matchers::StartsWith("reducer r2 is slow"));
  CHECK(std::chrono::duration<double>(last_call - 100us).count() < 1.3 * double(call_bytes) / kLink);
}

TEST_CASE("calls that are held for a change of weights go once that is called off") {
  const CoreSettings settings{.reducers = {"r0"}};
  int wakes = 0;
  CallQueue call_queue(settings, {[](size_t) {}, [&] { ++wakes; }});
  call_queue.resume(0, proto::Schedule({{.lanes = 1}}, 1), 100us);
  const auto post = [&] { call_queue.post({.kind = proto::Kind::kBarrier}, nullptr, nullptr); };
  post();
  call_queue.hold_later_calls(true);
  CHECK_FALSE(call_queue.progress().has_backlog);
  post();
  CHECK((wakes == 1 && call_queue.progress().next_to_send == 1 && call_queue.progress().has_backlog));
  call_queue.hold_later_calls(false);
  CHECK(call_queue.progress().next_to_send == 2);
}

TEST_CASE("the pacer fills the link and queues little more") {
  const double rate = GENERATE(1e7, 1e9);
  const Duration round_trip = GENERATE(as<Duration>(), 100us, 50ms);
  constexpr size_t kChunk = 16 << 10;
  Pacer pacer;
  pacer.restart(3 * kChunk, size_t{1} << 30, round_trip);

  const Duration on_the_link(static_cast<int64_t>(kChunk / rate * 1e9));
  std::deque<Time> answers;
  Time now{};
  size_t most = 0;
  while (now < 2s) {
    for (const bool is_open = pacer.is_open(); is_open && pacer.has_room(); pacer.on_sent(kChunk))
      answers.push_back(std::max(now + round_trip, answers.empty() ? now : answers.back()) + on_the_link);
    pacer.measure(true, now);
    if (now > 1500ms) most = std::max(most, answers.size() * kChunk);
    now = answers.front();
    answers.pop_front();
    pacer.on_answered(kChunk);
  }
  const double needed = rate * std::chrono::duration<double>(round_trip).count();
  CHECK(static_cast<double>(most) > needed);
  CHECK(static_cast<double>(most) < 2 * needed + 0.015 * rate);
}
