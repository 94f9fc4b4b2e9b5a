#pragma once

#include "client/lib/core/rate_sampler.hpp"
#include "client/lib/core/settings.hpp"

namespace allsum::client {

struct Sizes {
  size_t chunk_bytes = 0;
  size_t lanes = 0;
  size_t window = 0;
  bool operator==(const Sizes&) const = default;
};

// What the sample's rate calls for, within the settings, and with chunks of at least `least_chunk_bytes`.
Sizes size_for_rate(const CoreSettings& settings, const RateSample& sample, size_t window_bytes,
                    size_t least_chunk_bytes);

}  // namespace allsum::client
