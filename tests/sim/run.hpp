#pragma once

#include "tests/sim/plan.hpp"
#include "tests/sim/tally.hpp"

namespace allsum::sim {

struct Summary {
  size_t faults = 0;  // that struck
  size_t connections = 0;
};

// Plays a plan to its end, and throws Violation unless it ends as expected.
Summary run(const Plan& plan, Tally& tally, bool verbose);

}  // namespace allsum::sim
