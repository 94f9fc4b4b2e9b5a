// nccl-driver SCENARIO [NUMBER...]: one rank of a test of the NCCL plugin, with no GPU and no NCCL.
#include "tests/nccl/driver/bootstrap.hpp"

int main(int argc, char** argv) {
  using namespace allsum::driver;
  Scenarios scenarios = net_scenarios();
  for (const auto& scenario : collnet_scenarios()) scenarios.push_back(scenario);
  return run_scenario(scenarios, argc, argv);
}
