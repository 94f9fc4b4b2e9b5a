#pragma once

#include <cstdio>

#include "common/base/text.hpp"
#include "tests/sim/network.hpp"
#include "tests/sim/plan.hpp"
#include "tests/sim/tally.hpp"

namespace allsum::sim {

// What the machines of one run share.
struct Stage {
  Stage(const Plan& script, Tally& totals, bool traces)
      : plan(script),
        clock(plan.seed),
        network(clock, plan.roles.size(), plan.pool_size(), plan.settings().chunk_bytes),
        tick(std::clamp<Duration>(plan.settings().silence / 20, 50ms, 90ms)),
        slowest(clock.random.pick<Duration>({10us, 300us, 5ms})),
        tally(totals),
        verbose(traces) {}

  Duration some_lag() { return 1us + clock.random.up_to(clock.random.one_in(3) ? slowest : slowest / 30); }

  template <class... Parts>
  void trace(const Parts&... parts) const {
    if (!verbose) return;
    std::printf("%11.6f %s\n", std::chrono::duration<double>(clock.now).count(), cat(parts...).c_str());
  }

  const Plan& plan;
  Clock clock;
  Network network;
  Duration tick;
  Duration slowest;
  Tally& tally;
  bool verbose;
  std::function<void(Moment)> on_moment;
};

}  // namespace allsum::sim
