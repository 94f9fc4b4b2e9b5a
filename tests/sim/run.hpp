#pragma once

#include "tests/sim/coverage.hpp"
#include "tests/sim/scenario.hpp"

namespace allsum::sim {

struct Summary {
  size_t faults = 0;  // that struck
  size_t connections = 0;
};

// Plays a scenario to its end, and throws Violation unless it ends as expected.
Summary run(const Scenario& scenario, Coverage& coverage, bool verbose);

}  // namespace allsum::sim
