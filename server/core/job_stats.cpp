#include "server/core/job_stats.hpp"

#include <algorithm>

#include "proto/limits.hpp"

namespace allsum::server {
namespace {

using namespace std::chrono_literals;

constexpr Duration kSampleInterval = 10s;
constexpr size_t kSamplesKept = 4;
// Waits this long are reported one by one, so that `allsum status` can merge those of several reducers. The
// limit is well above its error in aligning their clocks.
constexpr Duration kLongWait = 50ms;

}  // namespace

void JobStats::note_wait(size_t rank, Time from, Time until) {
  const std::lock_guard lock(mutex_);
  if (until <= counted_until_) return;
  from = std::max(from, counted_until_);
  waited_[rank] += until - from;
  counted_until_ = until;
  if (until - from < kLongWait) return;
  if (long_waits_.size() == proto::kMaxLongWaits) long_waits_.pop_front();
  long_waits_.push_back({rank, from, until});
}

void JobStats::note_held_up(size_t rank, Duration total) {
  const std::lock_guard lock(mutex_);
  held_up_[rank] = std::max(held_up_[rank], total);
}

void JobStats::note_non_finite(const proto::NonFiniteEvent& event) {
  const std::lock_guard lock(mutex_);
  // Lanes are not in step, so an earlier call may be reported later.
  proto::keep_earlier(first_, event);
  // Once the model's weights are NaN every rank sends NaN, which does not show where it began.
  if (event.ranks.size() < waited_.size()) proto::keep_later(latest_, event);
}

uint64_t JobStats::note_progress(uint64_t first_call, uint64_t last_call, uint64_t result_bytes) {
  const std::lock_guard lock(mutex_);
  const auto calls = [this] { return first_call_ == 0 ? 0 : last_call_ - first_call_ + 1; };
  const uint64_t before = calls();
  first_call_ = first_call_ == 0 ? first_call : std::min(first_call_, first_call);
  last_call_ = std::max(last_call_, last_call);
  result_bytes_ += result_bytes;
  return calls() - before;
}

void JobStats::age(Time now) {
  const std::lock_guard lock(mutex_);
  if (!samples_.empty() && now - samples_.back().time < kSampleInterval) return;
  samples_.push_back({now, waited_, held_up_});
  if (samples_.size() > kSamplesKept) samples_.pop_front();
}

proto::JobSnapshot JobStats::read(Time now) const {
  const std::lock_guard lock(mutex_);
  const WaitSample oldest = samples_.empty() ? WaitSample{now, waited_, held_up_} : samples_.front();
  proto::JobSnapshot job{{.calls = last_call_,
                          .result_bytes = result_bytes_,
                          .recent_ms = static_cast<uint64_t>((now - oldest.time) / 1ms),
                          .first_non_finite = first_,
                          .latest_non_finite = latest_}};
  for (size_t rank = 0; rank < waited_.size(); ++rank) {
    // A wait counts when it ends, and may have begun before the oldest sample.
    const auto recently = [&](Duration waits) {
      return static_cast<uint64_t>(std::min(waits, now - oldest.time) / 1us);
    };
    job.ranks.push_back({.waited_us = static_cast<uint64_t>(waited_[rank] / 1us),
                         .recently_waited_us = recently(waited_[rank] - oldest.waited[rank]),
                         .recently_held_up_us = recently(held_up_[rank] - oldest.held_up[rank])});
  }
  for (const Wait& wait : long_waits_) {
    if (wait.until <= oldest.time) continue;
    // A lane may have read the clock after our caller did.
    job.ranks[wait.rank].long_waits.push_back(
        {static_cast<uint32_t>((now - std::min(wait.until, now)) / 1ms),
         static_cast<uint32_t>((wait.until - std::max(wait.from, oldest.time)) / 1ms)});
  }
  return job;
}

}  // namespace allsum::server
