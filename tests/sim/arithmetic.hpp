// The simulator is linked so that the reducers' calls of reduce::fold come here first.
#pragma once

#include <cstdint>
#include <optional>

#include "proto/types.hpp"

namespace allsum::sim {

struct Arithmetic {
  // Each fold gets other low bytes than the ones before, as if no two processors rounded alike.
  bool drifts = false;
  uint8_t drift = 0;
  // A fold of this type sets `crashed`, and the reducer that made it must die.
  std::optional<proto::Dtype> poison;
  bool crashed = false;
};

extern Arithmetic arithmetic;

}  // namespace allsum::sim
