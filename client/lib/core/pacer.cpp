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
  round_.reset();
}

void Pacer::on_answered(size_t bytes) {
  in_flight_ -= bytes;
  answered_ += bytes;
}

void Pacer::measure(bool held_back, Time now) {
  if (round_ && answered_ >= round_->ends_at && now > round_->start) {
    const auto bytes = static_cast<double>(answered_ - round_->answered_at_start);
    rates_[rounds_++ % rates_.size()] = bytes / Seconds(now - round_->start).count();
    const double needed = std::ranges::max(rates_) * Seconds(2 * round_trip_ + kSlack).count();
    const double gradual =
        std::clamp(needed, 0.5 * static_cast<double>(limit_), 2.0 * static_cast<double>(limit_));
    limit_ = std::clamp(static_cast<size_t>(gradual), least_, most_);
    round_.reset();
  }
  // A round starts at an answer, not at a send, so waiting for a late rank is not taken for a slow link.
  if (in_flight_ == 0) {
    round_.reset();
  } else if (!round_ && held_back) {
    round_ = Round{now, answered_, answered_ + in_flight_};
  }
}

}  // namespace allsum::client
