#include "client/lib/core/capacity_tuner.hpp"

#include <algorithm>
#include <cmath>
#include <utility>

namespace allsum::client {
namespace {

using namespace std::chrono_literals;

// A step that takes load off a full pool gains about a fifth, and one that overloads it loses as much. On the
// workers' side a step changes only a few percent, which samples cannot show. So a step down must gain, and a
// step up need only not lose.
constexpr double kStep = 1.25;
constexpr int kMostSteps = 4;
constexpr std::array kLeastRatio = {1.07, 0.95};  // by direction
constexpr int kSamples = 4;                       // in a mean
constexpr double kSampleError = 0.12;             // how far one may be off, as one with a call's start is
constexpr Duration kFirstPause = 20s;
constexpr Duration kLongestPause = 5min;
// A step up that fails costs far more than one that is late, so a short job makes none.
constexpr Duration kFirstRaise = 10s;
// A rate that falls to this part of what it was may mean that the pool has become slow.
constexpr double kSlump = 0.75;

}  // namespace

// The first sample after a change still shows the queues from before, and is left out.
void CapacityTuner::switch_to(uint16_t capacity) {
  capacity_ = capacity;
  samples_ = -1;
  total_ = 0;
}

void CapacityTuner::restart(Time now) {
  // The trial itself may have been the cause, and must not be repeated at once.
  if (is_on_trial()) backoffs_[direction_].extend(now, kFirstPause, kLongestPause);
  switch_to(settled_);
  steps_ = 1;
}

void CapacityTuner::settle_on(uint16_t capacity, Time now) {
  switch_to(settled_ = capacity);
  backoffs_ = {};
  backoffs_[kUp].extend(now, kFirstPause, kLongestPause);
  // A step down would be compared with the job's first, slow calls. So it waits for a slump.
  backoffs_[kDown].extend(now, kLongestPause, kLongestPause);
  rate_at_trial_ = 0;
  is_measured_ = true;
}

void CapacityTuner::on_sample(double rate, uint16_t enough, Time now) {
  if (!first_sample_at_) first_sample_at_ = now;
  if (++samples_ == 0) return;
  total_ += rate;
  const double mean = total_ / samples_;
  if (is_on_trial()) {
    const double needed = settled_rate_ * kLeastRatio[direction_];
    if (samples_ < kSamples && mean >= needed * (1 - kSampleError / samples_)) return;
    end_trial(mean >= needed, mean, now);
    if (samples_ < 0) return;
  } else if (samples_ == kSamples) {
    settled_rate_ = mean;
    if (is_measured_) rate_at_trial_ = std::max(rate_at_trial_, mean);
  } else {
    return;
  }
  samples_ = 0;
  total_ = 0;
  start_trial(enough, now);
}

void CapacityTuner::start_trial(uint16_t enough, Time now) {
  const double from = std::min(settled_, enough);
  const bool may_lower =
      from > 1 && (now >= backoffs_[kDown].until || settled_rate_ < kSlump * rate_at_trial_);
  const bool may_raise =
      settled_ < enough && now >= std::max(backoffs_[kUp].until, *first_sample_at_ + kFirstRaise);
  if (!may_lower && !may_raise) return;
  const Direction direction = may_lower && (direction_ == kDown || !may_raise) ? kDown : kUp;
  if (std::exchange(direction_, direction) != direction) steps_ = 1;
  const double factor = std::pow(kStep, steps_);
  switch_to(static_cast<uint16_t>(direction_ == kDown ? std::max(from / factor, 1.0)
                                                      : std::min<double>(std::ceil(from * factor), enough)));
}

void CapacityTuner::end_trial(bool has_paid, double rate, Time now) {
  is_measured_ = false;
  if (has_paid) {
    settled_ = capacity_;
    // The rate from before still counts, so that many small losses cannot add up unseen.
    settled_rate_ = std::max(settled_rate_, rate);
    steps_ = std::min(2 * steps_, kMostSteps);
    backoffs_ = {};
    return;
  }
  // After a long step that went too far, a short one may still pay.
  if (std::exchange(steps_, 1) == 1) backoffs_[direction_].extend(now, kFirstPause, kLongestPause);
  if (direction_ == kDown) rate_at_trial_ = settled_rate_;
  switch_to(settled_);
}

}  // namespace allsum::client
