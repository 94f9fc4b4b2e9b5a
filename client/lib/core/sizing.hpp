#pragma once

#include "client/lib/core/rate_sampler.hpp"
#include "client/lib/core/settings.hpp"
#include "proto/view.hpp"

namespace allsum::client {

// The chunk size, the lanes and the window that the sample's rate calls for, within the settings. The view has
// no entries, and is to be merged into the job's.
proto::View size_for_rate(const CoreSettings& settings, const RateSample& sample, size_t window_bytes,
                          size_t chunk_bytes_now);

}  // namespace allsum::client
