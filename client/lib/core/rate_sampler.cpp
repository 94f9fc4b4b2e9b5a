#include "client/lib/core/rate_sampler.hpp"

#include <algorithm>
#include <utility>

#include "client/lib/core/call_meter.hpp"

namespace allsum::client {
namespace {

using namespace std::chrono_literals;

constexpr Duration kShortestSample = 200ms;
constexpr int kLeastRoundTrips = 8;
constexpr uint64_t kSampleChunksPerReducer = 16;
// With a round trip, this stands for the wait for a call's first answer.
constexpr Duration kFirstAnswer = 100us;

}  // namespace

double RateSample::rate() const {
  double total = 0;
  for (const PerReducer& reducer : reducers) total += rate_of(reducer);
  return total;
}

void RateSampler::restart(size_t pool_size, size_t width, Duration round_trip) {
  *this = {};
  sample_ = {.reducers = std::vector<RateSample::PerReducer>(pool_size), .round_trip = round_trip};
  width_ = width;
}

void RateSampler::on_answered(size_t reducer, Time sent_at, uint64_t call_end, Time now) {
  if (!interval_) {
    interval_ = Interval{now - sample_.round_trip, now - sample_.round_trip - kFirstAnswer, 0};
    sample_.lead_in +=
        std::clamp<Duration>(interval_->counted_until - std::max(sent_at, last_answer_), 0s, kLongestLeadIn);
  }
  interval_->end_chunk = std::max(interval_->end_chunk, call_end);
  sample_.reducers[reducer].waited += now - std::max(sent_at, interval_->start);
  ++sample_.reducers[reducer].chunks;
  ++chunks_;
  last_answer_ = now;
}

void RateSampler::end_batch(uint64_t first_unanswered, Time now) {
  if (!interval_) return;
  sample_.time += now - std::exchange(interval_->counted_until, now);
  if (first_unanswered >= interval_->end_chunk) interval_.reset();
}

std::optional<RateSample> RateSampler::take() {
  const Duration shortest = std::max(kShortestSample, kLeastRoundTrips * sample_.round_trip);
  // Behind a very slow reducer, a full count of chunks would take too long.
  const uint64_t enough = sample_.time < 3 * shortest ? kSampleChunksPerReducer * width_ : width_;
  if (sample_.time + sample_.lead_in < shortest || chunks_ < enough) return std::nullopt;
  RateSample full = sample_;
  std::ranges::fill(sample_.reducers, RateSample::PerReducer{});
  sample_.time = sample_.lead_in = {};
  chunks_ = 0;
  return full;
}

}  // namespace allsum::client
