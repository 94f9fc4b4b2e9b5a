// The WeightTuner, against a model of links in place of a clock and a network.
#include "client/lib/core/weight_tuner.hpp"

#include <algorithm>
#include <numeric>
#include <random>

#include "tests/support/catch.hpp"

using namespace allsum;
using namespace allsum::client;
using namespace std::chrono_literals;

namespace {

// Capacities are in parts of a worker's link. All that is in flight queues at the bottleneck.
struct PoolModel {
  explicit PoolModel(std::vector<double> links) : capacities(std::move(links)) {
    tuner.on_pool_changed(capacities.size());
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
        const RateSample::PerReducer used{static_cast<uint64_t>(1e8 * rate() * share(i) * noise), 10,
                                          queues ? 200ms : 20ms};
        sample.reducers.push_back(share(i) > 0 ? used : RateSample::PerReducer{});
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
  std::string log;
  WeightTuner tuner{[](size_t slot) { return "r" + std::to_string(slot); },
                    [this](LogLevel, const std::string& line) { log += line + "\n"; }};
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

  pool.capacities[2] = 0.15;
  pool.run(25s);
  CHECK(pool.tuner.weights() == proto::Weights(5, proto::kFullWeight));
  CHECK_THAT(pool.log, Catch::Matchers::EndsWith("reducer r2 gets a full share again\n"));
}

TEST_CASE("uneven pools come near their best") {
  std::mt19937 random(2);
  for (int run = 0; run < 60; ++run) {
    std::vector<double> links(2 + random() % 10);
    for (double& link : links) link = std::array{0.01, 0.05, 0.2, 0.2}[random() % 4];
    // The tuner compares with the quickest quarter.
    for (size_t i = 0; i < links.size(); i += 4) links[i] = 0.2;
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

TEST_CASE("following a neighbour that moves costs less than it gains") {
  PoolModel pool(std::vector<double>(GENERATE(2, 4, 8), 0.1));
  const size_t size = pool.capacities.size();
  const Duration stay = GENERATE(as<Duration>(), 2s, 3s, 10s);
  double total = 0;
  for (size_t move = 0; move < 40; ++move) {
    pool.capacities[move % size] = 0.025;
    total += pool.run(stay) * (static_cast<double>(size) - 0.75) / 40;
    pool.capacities[move % size] = 0.1;
  }
  CHECK(total > 0.95 * 0.25 * static_cast<double>(size));
  pool.run(30s);
  CHECK(pool.tuner.weights() == proto::Weights(size, proto::kFullWeight));
}
