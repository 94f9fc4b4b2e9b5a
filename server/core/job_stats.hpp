#pragma once

#include <deque>
#include <mutex>
#include <vector>

#include "common/base/time.hpp"
#include "proto/snapshot.hpp"

namespace allsum::server {

// What a job's lanes have seen, for people: who is waited for, and who sent NaN or Inf. No result depends on
// it. Any thread may call it. Lanes come here only with news, so a chunk that is on time and finite takes no
// lock.
class JobStats {
 public:
  explicit JobStats(size_t world_size) : waited_(world_size) {}

  size_t world_size() const { return waited_.size(); }

  // Lanes wait side by side, so time that one has reported already does not count again.
  void note_wait(size_t rank, Time from, Time until);
  void note_non_finite(const proto::NonFiniteEvent& event);
  // Gives the number of calls that are new.
  uint64_t note_progress(uint64_t first_call, uint64_t last_call, uint64_t result_bytes);

  // To be called every second or so. It keeps "recently" to the last 30 to 40 seconds.
  void age(Time now);
  // Fills in only the fields that come from lanes.
  proto::Snapshot::Job read(Time now) const;

 private:
  struct Mark {
    Time time;
    std::vector<Duration> waited;
  };

  struct Wait {
    size_t rank;
    Time from;
    Time until;
  };

  mutable std::mutex mutex_;
  std::vector<Duration> waited_;  // for each rank
  Time counted_until_{};
  std::deque<Mark> marks_;
  std::deque<Wait> long_waits_;
  proto::NonFiniteEvent first_;
  proto::NonFiniteEvent latest_;
  uint64_t first_call_ = 0;
  uint64_t last_call_ = 0;
  uint64_t result_bytes_ = 0;
};

}  // namespace allsum::server
