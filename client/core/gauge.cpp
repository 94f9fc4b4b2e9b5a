#include "client/core/gauge.hpp"

#include <algorithm>
#include <utility>

namespace allsum::client {
namespace {

constexpr proto::Duration kShortestReading = std::chrono::milliseconds(100);
constexpr int kLeastRoundTrips = 8;
constexpr uint64_t kLeastChunksPerReducer = 8;

}  // namespace

void Gauge::restart(size_t pool_size, size_t width, proto::Duration round_trip) {
  *this = {};
  reading_ = {.reducers = std::vector<Reading::Reducer>(pool_size), .round_trip = round_trip};
  enough_chunks_ = kLeastChunksPerReducer * width;
}

void Gauge::on_answered(size_t reducer, size_t bytes, std::optional<proto::Time> offered_at,
                        proto::Time now) {
  if (!held_back_at_) return;
  Reading::Reducer& tally = reading_.reducers[reducer];
  tally.bytes += bytes;
  if (!offered_at) return;
  tally.waited += now - *offered_at;
  ++tally.timed_chunks;
  ++timed_chunks_;
}

void Gauge::end_batch(bool held_back, proto::Time now) {
  if (held_back_at_) reading_.time += now - *held_back_at_;
  held_back_at_ = held_back ? std::optional(now) : std::nullopt;
}

std::optional<Reading> Gauge::take() {
  if (timed_chunks_ < enough_chunks_ ||
      reading_.time < std::max(kShortestReading, kLeastRoundTrips * reading_.round_trip)) {
    return std::nullopt;
  }
  Reading full = reading_;
  std::ranges::fill(reading_.reducers, Reading::Reducer{});
  reading_.time = {};
  timed_chunks_ = 0;
  // The first one on new connections would show TCP's slow start.
  if (!std::exchange(is_warm_, true)) return std::nullopt;
  return full;
}

}  // namespace allsum::client
