#pragma once

#include <cstdio>

#include "common/base/text.hpp"
#include "tests/sim/coverage.hpp"
#include "tests/sim/network.hpp"
#include "tests/sim/scenario.hpp"

namespace allsum::sim {

// What the machines of one run share.
struct Simulation {
  Simulation(const Scenario& to_run, Coverage& totals, bool traces)
      : scenario(to_run),
        clock(scenario.seed),
        network(clock, scenario.workers.size(), scenario.pool_size(), scenario.settings().chunk_bytes),
        tick(std::clamp<Duration>(scenario.settings().silence / 20, 50ms, 90ms)),
        slowest(clock.random.pick<Duration>({10us, 300us, 5ms})),
        coverage(totals),
        verbose(traces) {}

  Duration some_lag() { return 1us + clock.random.up_to(clock.random.one_in(3) ? slowest : slowest / 30); }

  template <class... Parts>
  void trace(const Parts&... parts) const {
    if (!verbose) return;
    std::printf("%11.6f %s\n", std::chrono::duration<double>(clock.now).count(), cat(parts...).c_str());
  }

  const Scenario& scenario;
  Clock clock;
  SimNetwork network;
  Duration tick;
  Duration slowest;
  Coverage& coverage;
  bool verbose;
  size_t ranks_started = 0;  // in the first generation
  std::function<void(Moment)> on_moment;
  std::function<bool(size_t reducer)> is_up;
};

}  // namespace allsum::sim
