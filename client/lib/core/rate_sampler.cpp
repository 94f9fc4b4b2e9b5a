#include "client/lib/core/rate_sampler.hpp"

#include <algorithm>
#include <utility>

namespace allsum::client {
namespace {

constexpr Duration kShortestSample = std::chrono::milliseconds(100);
constexpr int kLeastRoundTrips = 8;
constexpr uint64_t kSampleChunksPerReducer = 8;

}  // namespace

void RateSampler::restart(size_t pool_size, size_t width, Duration round_trip) {
  *this = {};
  sample_ = {.reducers = std::vector<RateSample::PerReducer>(pool_size), .round_trip = round_trip};
  enough_chunks_ = kSampleChunksPerReducer * width;
}

void RateSampler::on_answered(uint64_t chunk, size_t reducer, size_t bytes, std::optional<Time> sent_at,
                              Time now) {
  if (!interval_) return;
  RateSample::PerReducer& totals = sample_.reducers[reducer];
  totals.bytes += bytes;
  // Chunks sent before the interval are timed from its start. On a fast link a whole call is in flight at
  // once, so there are no others to time.
  const std::optional<Time> since = chunk < interval_->next_to_send_at_start ? interval_->start : sent_at;
  if (!since) return;
  totals.waited += now - *since;
  ++totals.timed_chunks;
  ++timed_chunks_;
}

void RateSampler::end_batch(uint64_t first_unanswered, uint64_t next_to_send, uint64_t posted, Time now) {
  if (interval_) sample_.time += now - std::exchange(interval_->counted_until, now);
  if (next_to_send < posted || posted - first_unanswered >= enough_chunks_) {
    if (!interval_) interval_ = Interval{now, next_to_send, posted, now};
    interval_->end_chunk = posted;
  } else if (interval_ && first_unanswered >= interval_->end_chunk) {
    interval_.reset();
  }
}

std::optional<RateSample> RateSampler::take() {
  if (timed_chunks_ < enough_chunks_ ||
      sample_.time < std::max(kShortestSample, kLeastRoundTrips * sample_.round_trip)) {
    return std::nullopt;
  }
  RateSample full = sample_;
  std::ranges::fill(sample_.reducers, RateSample::PerReducer{});
  sample_.time = {};
  timed_chunks_ = 0;
  // The first sample on new connections is dropped, since it shows TCP's slow start.
  if (!std::exchange(is_warm_, true)) return std::nullopt;
  return full;
}

}  // namespace allsum::client
