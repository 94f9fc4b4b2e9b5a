#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <optional>

#include "common/base/time.hpp"

namespace allsum::client {

// Decides how much of the window to use. Too little leaves a fast or long link idle. Too much only queues,
// and lets some lanes run ahead of those that the next sum waits for, which idles the return path. So it
// keeps a little more in flight than the measured rate needs. Ranks need not agree on this.
class Pacer {
 public:
  // The limit stays between `least` bytes, which keep every reducer busy, and `most`.
  void restart(size_t least, size_t most, Duration round_trip) {
    least_ = std::min(least, most);
    most_ = most;
    limit_ = std::clamp(limit_, least_, most_);
    round_trip_ = round_trip;
    in_flight_ = 0;
    flight_.reset();
  }

  // Whether to send more now. It waits until a quarter of the limit is free, so that each system call has
  // plenty to move.
  bool is_open() const { return in_flight_ + (limit_ - least_) / 4 < limit_; }
  bool has_room() const { return in_flight_ < limit_; }

  void on_sent(size_t bytes) { in_flight_ += bytes; }
  void on_answered(size_t bytes) {
    in_flight_ -= bytes;
    answered_ += bytes;
  }

  // After a batch of answers and the sends that it allowed. `has_backlog` says that more is waiting to go.
  void measure(bool has_backlog, Time now) {
    if (flight_ && answered_ >= flight_->ends_at && now > flight_->start) {
      const auto bytes = static_cast<double>(answered_ - flight_->answered_at_start);
      rates_[flights_++ % rates_.size()] = bytes / Seconds(now - flight_->start).count();
      const double needed = std::ranges::max(rates_) * Seconds(2 * round_trip_ + kSlack).count();
      const double gradual =
          std::clamp(needed, 0.5 * static_cast<double>(limit_), 2.0 * static_cast<double>(limit_));
      limit_ = std::clamp(static_cast<size_t>(gradual), least_, most_);
      flight_.reset();
    }
    // A flight starts at an answer, not at a send, so that a late rank is not taken for a slow link.
    if (in_flight_ == 0) {
      flight_.reset();
    } else if (!flight_ && has_backlog) {
      flight_ = Flight{now, answered_, answered_ + in_flight_};
    }
  }

 private:
  // Beyond the network's round trip, a chunk waits for threads to wake on every rank and on its reducer.
  static constexpr Seconds kSlack = std::chrono::milliseconds(10);

  // One measurement of the rate.
  struct Flight {
    Time start;
    uint64_t answered_at_start;
    uint64_t ends_at;  // when this much is answered, all that was in flight at the start has come back
  };

  size_t least_ = 1;
  size_t most_ = 1;
  size_t limit_ = 1;
  Duration round_trip_{};
  size_t in_flight_ = 0;
  uint64_t answered_ = 0;
  std::optional<Flight> flight_;
  // Bytes a second of the last flights. The highest counts, since a late rank can spoil any one of them.
  std::array<double, 3> rates_{};
  size_t flights_ = 0;
};

}  // namespace allsum::client
