#include "client/lib/core/sizing.hpp"

#include <algorithm>
#include <bit>
#include <cmath>

namespace allsum::client {
namespace {

using namespace std::chrono_literals;

// How long a rank may take to send each reducer one chunk. A call spends a few such rounds filling and
// emptying the pipeline, and larger chunks cost less CPU.
constexpr Seconds kRound = 4ms;
// A chunk also keeps a reducer's link busy for that long, so that a fast reducer with many ranks gets large
// ones.
constexpr Seconds kFrameTime = 100us;
// What a lane's thread on a reducer should take in, in bytes a second. It is well under a core's limit, so
// that a lane at that limit is seen to need help.
constexpr double kLaneRate = 3e9 / 8;
// What one TCP connection should have on the wire, well under the kernel's default limit on its send buffer.
constexpr double kLaneBytes = 1 << 20;

// A power of two, so that the view changes only a few times.
size_t fit(double needed, size_t least, size_t most) {
  const double bounded = std::min(std::ceil(needed), static_cast<double>(most));
  return std::min(std::max(std::bit_ceil(static_cast<size_t>(bounded)), least), most);
}

}  // namespace

Sizes size_for_rate(const CoreSettings& settings, const RateSample& sample, size_t window_bytes,
                    size_t least_chunk_bytes) {
  const double rate = sample.rate_of(std::ranges::max(sample.reducers, {}, &RateSample::PerReducer::bytes));
  const double lanes = std::max(rate * settings.world_size / kLaneRate,
                                rate * Seconds(sample.round_trip).count() / kLaneBytes);
  const size_t chunk_bytes = fit(rate * std::max(kRound, kFrameTime * settings.world_size).count(),
                                 least_chunk_bytes, settings.chunk_bytes);
  const double window = static_cast<double>(window_bytes) / static_cast<double>(chunk_bytes);
  return {chunk_bytes, fit(lanes, settings.lanes, settings.most_lanes),
          fit(window, settings.window, settings.most_window)};
}

}  // namespace allsum::client
