#pragma once

#include <deque>
#include <mutex>
#include <vector>

#include "common/base/time.hpp"
#include "proto/snapshot.hpp"

namespace allsum::server {

// A job's statistics for `allsum status` and the metrics: which ranks the others wait for, and which sent NaN
// or Inf. No result depends on them. Any thread may call it. Lanes call it only for a late or non-finite
// chunk, so an ordinary chunk takes no lock.
class JobStats {
 public:
  explicit JobStats(size_t world_size) : waited_(world_size), held_up_(world_size) {}

  size_t world_size() const { return waited_.size(); }

  // Several lanes wait for a rank at once, so an interval that one has reported is not counted again.
  void note_wait(size_t rank, Time from, Time until);
  // For how long the ranks of its host have waited for `rank` so far.
  void note_held_up(size_t rank, Duration total);
  void note_non_finite(const proto::NonFiniteEvent& event);
  // Returns how many of these calls no lane had reported before.
  uint64_t note_progress(uint64_t first_call, uint64_t last_call, uint64_t result_bytes);

  // Call it every second or so. It moves the "recent" interval, which covers the last 30 to 40 seconds.
  void age(Time now);
  // Fills in only the fields that come from lanes.
  proto::JobSnapshot read(Time now) const;

 private:
  struct WaitSample {
    Time time;
    std::vector<Duration> waited;
    std::vector<Duration> held_up;
  };

  struct Wait {
    size_t rank;
    Time from;
    Time until;
  };

  mutable std::mutex mutex_;
  std::vector<Duration> waited_;  // for each rank
  std::vector<Duration> held_up_;
  Time counted_until_{};
  std::deque<WaitSample> samples_;
  std::deque<Wait> long_waits_;
  proto::NonFiniteEvent first_;
  proto::NonFiniteEvent latest_;
  uint64_t first_call_ = 0;
  uint64_t last_call_ = 0;
  uint64_t result_bytes_ = 0;
};

}  // namespace allsum::server
