#pragma once

#include "tests/nccl/driver/bootstrap.hpp"

namespace allsum::driver {

Scenarios net_scenarios();
Scenarios collnet_scenarios();

}  // namespace allsum::driver
