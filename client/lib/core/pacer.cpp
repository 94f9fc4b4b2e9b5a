#include "client/lib/core/pacer.hpp"

#include <cstdlib>

namespace allsum::client {
namespace {

using namespace std::chrono_literals;

double knob(const char* name, double value) { return getenv(name) ? atof(getenv(name)) : value; }

// The least in flight on a lane: one chunk going there, one being summed, and one coming back.
const size_t kLeastChunksPerLane = knob("X_LANE", 3);
// The least in flight in all. A reducer that many ranks share answers slowly, so the measured rate alone
// would starve it.
const size_t kLeastChunks = knob("X_ALL", 16);
// Beyond the network's round trip, a chunk waits for threads to wake on every rank and on its reducer.
const Seconds kSlack = 1ms * knob("X_SLACK", 10);
const double kMostSlackBytes = knob("X_MOST", 1 << 20);
const size_t kBestBatch = knob("X_BATCH", 256 << 10);
// A little over TCP's shortest retransmission timeout.
const Seconds kLossTime = 1ms * knob("X_LOSS", 300);

}  // namespace

void Pacer::set_path(size_t lanes, size_t chunk_bytes, Duration round_trip) {
  const size_t before = in_flight();
  lanes_ = lanes;
  least_ = std::max(kLeastChunksPerLane, kLeastChunks / lanes) * chunk_bytes;
  round_trip_ = round_trip;
  flight_.reset();
  set_allowance(before / lanes);
}

void Pacer::measure(uint64_t backlog, Time now) {
  if (flight_ && answered_ - flight_->answered_at_start >= in_flight() && now > flight_->start) {
    const auto bytes = static_cast<double>(answered_ - flight_->answered_at_start);
    rates_[flights_++ % rates_.size()] = bytes / Seconds(now - flight_->start).count();
    const double lane_rate = rate() / static_cast<double>(lanes_);
    const double needed =
        lane_rate * Seconds(2 * round_trip_).count() + std::min(lane_rate * kSlack.count(), kMostSlackBytes);
    set_allowance(std::clamp(static_cast<size_t>(needed), allowance_.in_flight / 2, allowance_.in_flight * 2));
    flight_.reset();
  }
  // A flight starts at an answer, not at a send, so that a late rank is not taken for a slow link.
  if (backlog == 0) {
    flight_.reset();
  } else if (!flight_ && backlog >= in_flight()) {
    flight_ = Flight{now, answered_};
  }
}

size_t Pacer::lead() const {
  return std::max(4 * in_flight(), static_cast<size_t>(rate() * kLossTime.count()));
}

void Pacer::set_allowance(size_t in_flight) {
  allowance_.in_flight = std::max(in_flight, least_);
  allowance_.batch = std::min((allowance_.in_flight - least_) / 2, kBestBatch);
}

}  // namespace allsum::client
