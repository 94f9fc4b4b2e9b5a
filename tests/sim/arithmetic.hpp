// The simulator is linked so that the reducers' calls of reduce::fold come here first.
#pragma once

#include <cstdint>

namespace allsum::sim {

struct Arithmetic {
  // Each fold gets other low bytes than the ones before, as if no two processors rounded alike.
  bool drifts = false;
  uint8_t drift = 0;
};

extern Arithmetic arithmetic;

}  // namespace allsum::sim
