// What CollNet and the tuner read from the environment, NCCL's own variables included.
#pragma once

#include <cstdint>
#include <string_view>

#include "client/nccl/settings.hpp"
#include "proto/wire.hpp"

namespace allsum::nccl {

// On two nodes a ring sends no more than the reducers would get.
constexpr size_t kLeastNodes = 3;
// NCCL's limit for CollNet.
constexpr size_t kMostGpusOnNode = 8;

// What NCCL_ALGO says of CollNet for an all-reduce.
enum class AlgoChoice : uint8_t { kUnset, kAllows, kForces, kExcludes };
AlgoChoice parse_algo(std::string_view text);

// What the tuner's answers depend on. Nodes compare it before they use the reducers.
struct TunerSettings {
  uint32_t least_bytes = 0;
  AlgoChoice algo = AlgoChoice::kUnset;
  uint8_t least_channels = 0;
  proto::Wire wire = proto::Wire::kExact;

  bool operator==(const TunerSettings&) const = default;
};

struct PoolSettings {
  bool has_pool = false;
  // Tells apart the pools on 127.0.0.1 of several nodes: the sum of their ports. Otherwise 0.
  uint32_t loopback_mark = 0;
  TunerSettings tuning;
  Seconds wait{};
};

// Throws std::invalid_argument, naming the variable.
PoolSettings read_pool_settings();

}  // namespace allsum::nccl
