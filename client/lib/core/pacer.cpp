#include "client/lib/core/pacer.hpp"

#include <algorithm>

namespace allsum::client {
namespace {

using Seconds = std::chrono::duration<double>;

// Beyond the network's round trip, a chunk waits for threads to wake on every rank and on its reducer.
constexpr Seconds kSlack = std::chrono::milliseconds(10);

}  // namespace

void Pacer::restart(size_t least, size_t most, Duration round_trip) {
  least_ = std::min(least, most);
  most_ = most;
  limit_ = std::clamp(limit_, least_, most_);
  round_trip_ = round_trip;
  in_flight_ = 0;
  flight_.reset();
}

void Pacer::on_answered(size_t bytes) {
  in_flight_ -= bytes;
  answered_ += bytes;
}

void Pacer::measure(bool has_backlog, Time now) {
  if (flight_ && answered_ >= flight_->ends_at && now > flight_->start) {
    const auto bytes = static_cast<double>(answered_ - flight_->answered_at_start);
    rates_[flights_++ % rates_.size()] = bytes / Seconds(now - flight_->start).count();
    const double needed = std::ranges::max(rates_) * Seconds(2 * round_trip_ + kSlack).count();
    const double gradual =
        std::clamp(needed, 0.5 * static_cast<double>(limit_), 2.0 * static_cast<double>(limit_));
    limit_ = std::clamp(static_cast<size_t>(gradual), least_, most_);
    flight_.reset();
  }
  // A flight starts at an answer, not at a send, so that waiting for a late rank is not taken for a slow
  // link.
  if (in_flight_ == 0) {
    flight_.reset();
  } else if (!flight_ && has_backlog) {
    flight_ = Flight{now, answered_, answered_ + in_flight_};
  }
}

}  // namespace allsum::client
