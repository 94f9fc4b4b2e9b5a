#pragma once

#include "tests/sim/stage.hpp"

namespace allsum::sim {

// Plays a scenario to its end, and throws Violation unless it ends as expected.
Summary run(const Scenario& scenario, Coverage& coverage, bool verbose);

}  // namespace allsum::sim
