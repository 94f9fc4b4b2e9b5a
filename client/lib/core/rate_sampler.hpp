#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <vector>

#include "common/base/time.hpp"

namespace allsum::client {

// How each reducer did while this rank was waiting for the pool, and not for another rank or its own caller.
struct RateSample {
  struct PerReducer {
    uint64_t bytes = 0;
    uint64_t chunks = 0;
    Duration waited{};  // their total time from being sent to being answered
  };

  // Bytes a second, in all or of one reducer, with `lead_in` counted.
  double rate() const;
  double rate_of(const PerReducer& reducer) const {
    return static_cast<double>(reducer.bytes) / Seconds(time + lead_in).count();
  }

  std::vector<PerReducer> reducers;
  Duration time{};
  Duration round_trip{};
  // The calls' waits for their first answers, each up to a limit. Without this, weights that
  // merely delay the first answer of a small call would seem faster.
  Duration lead_in{};
};

// Takes samples for rank 0's tuning. The clock runs from a call's first answer, which shows that every rank
// has made the call, until its last.
class RateSampler {
 public:
  void restart(size_t pool_size, size_t width, Duration round_trip);
  // `call_end` is the chunk after the call's last.
  void on_answered(size_t reducer, Time sent_at, uint64_t call_end, Time now);
  // The chunk and all before it are answered. Only this is progress, since lanes can run ahead for a while.
  void on_passed(size_t reducer, size_t bytes) { sample_.reducers[reducer].bytes += bytes; }
  void end_batch(uint64_t first_unanswered, Time now);

  // A sample, once it covers enough chunks and time.
  std::optional<RateSample> take();

 private:
  struct Interval {
    Time start;
    Time counted_until;
    uint64_t end_chunk;
  };

  RateSample sample_;
  uint64_t chunks_ = 0;
  Time last_answer_{};
  size_t width_ = 1;
  std::optional<Interval> interval_;
};

}  // namespace allsum::client
