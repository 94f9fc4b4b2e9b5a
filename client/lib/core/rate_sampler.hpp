#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <vector>

#include "common/base/time.hpp"

namespace allsum::client {

// How each reducer did over intervals that were not application-limited: this rank always had chunks to send.
struct RateSample {
  struct PerReducer {
    uint64_t bytes = 0;
    uint64_t timed_chunks = 0;
    Duration waited{};  // their total time from dispatch to answer
  };

  std::vector<PerReducer> reducers;
  Duration time{};
  Duration round_trip{};
};

// Takes samples for the WeightTuner. The start of a call is left out, since it waits for the latest rank.
class RateSampler {
 public:
  void restart(size_t pool_size, size_t width, Duration round_trip);
  // `sent_at` is given only if an answer triggered the send.
  void on_answered(uint64_t chunk, size_t reducer, size_t bytes, std::optional<Time> sent_at, Time now);
  // After a batch of answers and the sends that it allowed. The numbers are the CallQueue's.
  void end_batch(uint64_t first_unanswered, uint64_t next_to_send, uint64_t posted, Time now);

  // A sample, once it covers enough chunks and time.
  std::optional<RateSample> take();

 private:
  // From the first answer to a large call until the last, or on through the calls that are queued behind it.
  struct Interval {
    Time start;
    uint64_t next_to_send_at_start;
    uint64_t end_chunk;
    Time counted_until;
  };

  RateSample sample_;
  uint64_t timed_chunks_ = 0;
  uint64_t enough_chunks_ = 1;
  std::optional<Interval> interval_;
  bool is_warm_ = false;
};

}  // namespace allsum::client
