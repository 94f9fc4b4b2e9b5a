#include "client/lib/core/capacity_tuner.hpp"

#include <algorithm>
#include <cmath>
#include <utility>

namespace allsum::client {
namespace {

using namespace std::chrono_literals;

// A step that takes load off a full pool gains about a fifth, and one that overloads it loses as much. On the
// workers' side a step changes only a few percent, which a sample cannot show. So a step down must gain, twice
// in a row, and a step up need only not lose.
constexpr double kStep = 1.25;
constexpr double kLeastGain = 1.07;
constexpr double kMostLoss = 0.95;
constexpr int kSamplesToLower = 2;
constexpr int kMostSteps = 4;
constexpr Duration kFirstPause = 20s;
constexpr Duration kLongestPause = 5min;
// A rate that falls to this part of what it was may mean that the pool has become slow.
constexpr double kSlump = 0.75;

}  // namespace

void CapacityTuner::restart() {
  capacity_ = settled_;
  rates_ = {};
  steps_ = 1;
}

void CapacityTuner::on_sample(double rate, uint16_t enough, Time now) {
  if (is_on_trial()) return judge_trial(rate, now);
  rates_ = {rates_[1], rate};
  if (rates_[0] > 0) start_trial(enough, now);
}

void CapacityTuner::start_trial(uint16_t enough, Time now) {
  const double from = std::min(settled_, enough);
  const bool may_lower =
      from > 1 && (now >= backoffs_[kDown].until || std::ranges::max(rates_) < kSlump * rate_at_trial_);
  const bool may_raise = settled_ < enough && now >= backoffs_[kUp].until;
  if (!may_lower && !may_raise) return;
  const Direction direction = may_lower && (direction_ == kDown || !may_raise) ? kDown : kUp;
  if (direction != direction_) steps_ = 1;
  direction_ = direction;
  const double factor = std::pow(kStep, steps_);
  capacity_ = static_cast<uint16_t>(direction_ == kDown ? std::max(from / factor, 1.0)
                                                        : std::min<double>(std::ceil(from * factor), enough));
  trial_samples_ = 0;
}

void CapacityTuner::judge_trial(double rate, Time now) {
  const double before = std::ranges::max(rates_);
  if (rate < before * (direction_ == kDown ? kLeastGain : kMostLoss)) {
    capacity_ = settled_;
    // After a long step that went too far, a short one may still pay.
    if (std::exchange(steps_, 1) == 1) backoffs_[direction_].extend(now, kFirstPause, kLongestPause);
    if (direction_ == kDown) rate_at_trial_ = before;
    rates_ = {0, before};
    return;
  }
  if (direction_ == kDown && ++trial_samples_ < kSamplesToLower) return;
  settled_ = capacity_;
  // The rate before still counts, so that many small losses cannot add up unseen.
  rates_ = {0, std::max(rate, before)};
  steps_ = std::min(2 * steps_, kMostSteps);
  backoffs_ = {};
}

}  // namespace allsum::client
