#pragma once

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
  void restart(size_t least, size_t most, Duration round_trip);

  // Whether to send more now. It waits until a quarter of the limit is free, so that each system call has
  // plenty to move.
  bool is_open() const { return in_flight_ + (limit_ - least_) / 4 < limit_; }
  bool has_room() const { return in_flight_ < limit_; }

  void on_sent(size_t bytes) { in_flight_ += bytes; }
  void on_answered(size_t bytes);
  // After a batch of answers and the sends that it allowed. `has_backlog` says that more is waiting to go.
  void measure(bool has_backlog, Time now);

 private:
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
