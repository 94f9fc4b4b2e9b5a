#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <optional>

#include "common/base/time.hpp"

namespace allsum::client {

// Decides how much each lane has in flight. Too little leaves a fast or long link idle, or spends the CPU on
// small system calls. Too much only queues, in front of other jobs' calls too. So it follows the measured
// rate. Ranks need not agree on this.
class Pacer {
 public:
  // What one lane may do.
  struct Allowance {
    size_t in_flight = 0;
    size_t batch = 0;  // it waits until it may send this much at once, unless it has less to send
  };

  struct Path {
    size_t lanes = 1;  // of reducers with a full share
    size_t chunk_bytes = 1;
    Duration round_trip{};
    double crowding = 1;  // a reducer's traffic over this rank's
  };

  // The rate that was measured so far still holds.
  void set_path(const Path& path);
  void on_answered(size_t bytes) { answered_ += bytes; }
  // A lane has waited for TCP's retransmission timeout.
  void on_timeout(Time now);
  // After a batch of answers. `backlog` is the bytes that are posted and not answered.
  void measure(uint64_t backlog, Time now);

  Allowance allowance() const { return allowance_; }
  size_t in_flight() const { return allowance_.in_flight * path_.lanes; }
  // How many bytes the other lanes should be able to run ahead of one that waits for a lost packet.
  size_t lead() const;
  // The window that this rate calls for, in bytes.
  size_t needed_window() const;

 private:
  // One measurement of the rate.
  struct Flight {
    Time start;
    uint64_t answered_at_start;
  };

  double rate() const { return std::ranges::max(rates_); }
  void set_allowance(size_t in_flight);

  Path path_;
  Time lossy_until_{};
  bool is_lossy_ = false;
  Allowance allowance_;
  uint64_t answered_ = 0;
  std::optional<Flight> flight_;
  // Bytes a second of the last flights. The highest counts, since a late rank can spoil any one of them.
  std::array<double, 3> rates_{};
  size_t flights_ = 0;
};

}  // namespace allsum::client
