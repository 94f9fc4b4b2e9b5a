// The share of colocated reducers, against a model of the links.
#include "client/lib/core/capacity_tuner.hpp"

#include <algorithm>
#include <cmath>
#include <random>

#include "tests/support/catch.hpp"

using namespace allsum;
using namespace std::chrono_literals;

namespace {

// Each of `hosts` has a reducer of its own. Links are in parts of a worker's.
struct MixedPool {
  double colocated_part(double assumed_links) const {
    const double k = std::min(assumed_links, hosts);
    return hosts * (hosts - k) / (hosts * (hosts - k) + k * (2 * hosts - 2));
  }
  double rate(double assumed_links) const {
    const double own = colocated_part(assumed_links);
    return 1 / std::max(1 + (hosts - 2) * own / hosts, hosts * (1 - own) / (spares * spare_link));
  }

  // The mean rate, as a part of the best possible.
  double run(Duration time) {
    double total = 0;
    own_part = 0;
    const auto samples = static_cast<double>(time / 200ms);
    for (const Time end = now + time; now < end; now += 200ms) {
      const double assumed = spares * tuner.capacity() / proto::kLinkCapacity;
      total += rate(assumed);
      own_part += colocated_part(assumed) / samples;
      tuner.on_sample(rate(assumed) * std::uniform_real_distribution(0.95, 1.05)(random),
                      static_cast<uint16_t>(std::ceil(hosts * proto::kLinkCapacity / spares)), now);
    }
    return total / samples / rate(spares * spare_link);
  }

  double hosts;
  double spares;
  double spare_link;
  client::CapacityTuner tuner{};
  std::mt19937 random{1};
  Time now{};
  double own_part = 0;
};

}  // namespace

TEST_CASE("own reducers take what a pool that is small, slow or fast leaves") {
  MixedPool pool{GENERATE(4.0, 32.0), GENERATE(1.0, 4.0, 20.0), GENERATE(0.05, 0.25, 1.0, 3.0)};
  CAPTURE(pool.hosts, pool.spares, pool.spare_link);
  pool.run(30s);
  CHECK(pool.run(10min) > 0.92);
}

TEST_CASE("own reducers get next to nothing while the pool fills the links") {
  MixedPool pool = GENERATE(MixedPool{8, 8, 1}, MixedPool{8, 2, 4.5}, MixedPool{8, 20, 0.5});
  pool.run(1min);
  CHECK(pool.run(10min) > 0.98);
  CHECK(pool.own_part < 0.002);
}

TEST_CASE("a pool that turns slow is relieved at once, and gets its share back") {
  MixedPool pool{8, 8, 1};
  pool.run(1h);
  pool.spare_link = 0.2;
  pool.run(15s);
  CHECK(pool.run(1min) > 0.92);
  pool.spare_link = 1;
  pool.run(2min);
  CHECK(pool.run(1min) > 0.98);
}

TEST_CASE("a pool that was measured as full gets no trial until it turns slow") {
  MixedPool pool{8, 8, 1};
  pool.tuner.settle_on(proto::kLinkCapacity, pool.now);
  pool.run(2min);
  CHECK(pool.own_part == 0);
  pool.spare_link = 0.2;
  pool.run(15s);
  CHECK(pool.run(1min) > 0.92);
}
