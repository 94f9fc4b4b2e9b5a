#include "client/lib/core/weight_tuner.hpp"

#include <algorithm>
#include <cmath>

#include "common/base/text.hpp"

namespace allsum::client {
namespace {

using namespace std::chrono_literals;
using proto::kFullWeight;

constexpr int kSamplesToConfirm = 3;
// The part of its capacity that a slow reducer is given. At its very limit it would queue, and hold up the
// others' sums.
constexpr double kHeadroom = 0.85;
// A reducer that deserves less gets nothing: it would add little, and each of its chunks would delay a call.
constexpr int kLeastWeight = kFullWeight / 16;
// Rates closer than this differ by chance.
constexpr double kClearGain = 1.15;
constexpr Duration kFirstDelay = 5s;
constexpr Duration kLongestTrialDelay = 5min;
constexpr Duration kLongestRaiseDelay = 20s;

double mean_wait(const RateSample::PerReducer& reducer) {
  return Seconds(reducer.waited).count() / static_cast<double>(std::max<uint64_t>(reducer.chunks, 1));
}

// The mean wait beyond which a reducer lags. It is well over that of the quicker ones, and the excess must be
// queueing, not the network's round trip or the order in which threads wake. One that waits far less than the
// slowest would only take the blame for it.
double lag_threshold(const RateSample& sample) {
  std::vector<double> waits;
  for (const RateSample::PerReducer& reducer : sample.reducers) {
    if (reducer.chunks > 0) waits.push_back(mean_wait(reducer));
  }
  if (waits.empty()) return 0;
  std::ranges::sort(waits);
  const double quick = waits[(waits.size() - 1) / 4];
  return std::max({waits.back() / 3, 1.5 * quick, 1.75 * quick - 0.75 * Seconds(sample.round_trip).count(),
                   quick + Seconds(1ms).count()});
}

}  // namespace

void WeightTuner::on_pool_changed(size_t slots) {
  reducers_.resize(slots);
  settled_.resize(slots, kFullWeight);
  settle(settled_);
  for (PerReducer& reducer : reducers_) reducer.lagging_for = 0;
}

void WeightTuner::forget(size_t slot) {
  if (slot >= reducers_.size()) return;
  reducers_[slot] = {};
  weights_[slot] = settled_[slot] = kFullWeight;
}

void WeightTuner::on_sample(const RateSample& sample, Time now) {
  const double threshold = lag_threshold(sample);
  for (size_t i = 0; i < reducers_.size(); ++i) {
    int& lagging_for = reducers_[i].lagging_for;
    lagging_for =
        mean_wait(sample.reducers[i]) > threshold ? std::min(lagging_for + 1, kSamplesToConfirm) : 0;
  }
  const double rate = sample.rate();
  if (state_ == State::kRaising && !judge_raise(rate, now)) return;
  if (state_ == State::kSteady) {
    if (start_trial(sample, now)) return;
    settled_rate_ = rate;
    return raise(now);
  }
  // A reducer that works takes load off the others, so the fitted weights win a near tie.
  if (rate * (state_ == State::kFitted && best_ != settled_ ? 1.05 : 1) > best_rate_) {
    best_ = weights_;
    best_rate_ = rate;
  }
  if (state_ == State::kFitted || !(widen_trial() || fit(rate))) end_trial(now);
}

bool WeightTuner::start_trial(const RateSample& sample, Time now) {
  const double rate = sample.rate();
  proto::Weights without = weights_;
  bool another_could_help = false;
  for (size_t i = 0; i < reducers_.size(); ++i) {
    PerReducer& reducer = reducers_[i];
    const bool is_due = now >= reducer.trial.until || rate < reducer.rate_at_trial / 2;
    reducer.is_on_trial = reducer.lagging_for == kSamplesToConfirm && is_due;
    reducer.rate_before_trial = sample.rate_of(sample.reducers[i]);
    if (reducer.is_on_trial) without[i] = 0;
    another_could_help = another_could_help || (reducer.lagging_for == 0 && weights_[i] == kFullWeight &&
                                                sample.reducers[i].bytes > 0);
  }
  if (without == weights_ || !another_could_help) return false;
  // A trial must beat the better of the last two samples, so that it does not take credit for the end of a
  // bad moment.
  best_rate_ = kClearGain * std::max(rate, settled_rate_);
  best_ = settled_;
  settled_rate_ = rate;
  weights_ = without;
  state_ = State::kWithout;
  return true;
}

// A reducer that is known to be slow may be what holds the trial back. True if one has joined it.
bool WeightTuner::widen_trial() {
  const proto::Weights before = weights_;
  for (size_t i = 0; i < weights_.size(); ++i) {
    if (reducers_[i].lagging_for == 0 || weights_[i] == kFullWeight) continue;
    reducers_[i].is_on_trial = true;
    weights_[i] = 0;
  }
  return weights_ != before;
}

// Gives those on trial as many bytes a second as they had before, less the headroom, now that the others go
// at `rate`. False if that leaves nothing to try.
bool WeightTuner::fit(double rate) {
  double others_before = 0;
  for (const PerReducer& reducer : reducers_)
    others_before += reducer.is_on_trial ? 0 : reducer.rate_before_trial;
  if (rate < kClearGain * others_before) return false;
  const proto::Weights without = weights_;
  for (size_t i = 0; i < weights_.size(); ++i) {
    const double weight = kHeadroom * settled_[i] * others_before / rate;
    if (reducers_[i].is_on_trial && weight >= kLeastWeight) weights_[i] = static_cast<uint8_t>(weight);
  }
  state_ = State::kFitted;
  return weights_ != without;
}

void WeightTuner::end_trial(Time now) {
  for (PerReducer& reducer : reducers_) {
    if (reducer.is_on_trial && best_ == settled_) {
      reducer.trial.extend(now, kFirstDelay, kLongestTrialDelay);
      reducer.rate_at_trial = settled_rate_;
    } else if (reducer.is_on_trial) {
      reducer.trial = {};
      reducer.raise.extend(now, kFirstDelay, kLongestRaiseDelay);
    } else if (best_ != settled_) {
      reducer.raise.until = now;  // the trouble may have moved on from this one
    }
    if (reducer.is_on_trial) reducer.lagging_for = 0;
  }
  if (best_ != settled_) settled_rate_ = best_rate_;
  settle(best_);
}

// Doubles the weight of each slow reducer whose back-off has passed.
void WeightTuner::raise(Time now) {
  for (size_t i = 0; i < weights_.size(); ++i) {
    if (now >= reducers_[i].raise.until)
      weights_[i] = static_cast<uint8_t>(std::clamp<int>(2 * weights_[i], kLeastWeight, kFullWeight));
  }
  state_ = weights_ != settled_ ? State::kRaising : State::kSteady;
}

// True if the raised weights stay.
bool WeightTuner::judge_raise(double rate, Time now) {
  // When most reducers are raised too far, none of them stands out as lagging.
  const bool any_lags = std::ranges::any_of(reducers_, &PerReducer::lagging_for);
  bool all_kept_up = true;
  for (size_t i = 0; i < weights_.size() && rate * kClearGain < settled_rate_; ++i) {
    if (weights_[i] == settled_[i] || (any_lags && reducers_[i].lagging_for == 0)) continue;
    reducers_[i].raise.extend(now, kFirstDelay, kLongestRaiseDelay);
    reducers_[i].lagging_for = 0;
    all_kept_up = false;
  }
  // A raised reducer that lagged hides how the others would have done, so they are tried again.
  settle(all_kept_up ? weights_ : settled_);
  return all_kept_up;
}

void WeightTuner::settle(const proto::Weights& weights) {
  for (size_t i = 0; i < weights.size(); ++i) {
    if (weights[i] < reducers_[i].told_weight) {
      reducers_[i].told_weight = weights[i];
      log_(LogLevel::kWarning, cat("reducer ", name_of_(i), " is slow; it gets ",
                                   std::lround(100.0 * weights[i] / kFullWeight), "% of a full share"));
    } else if (weights[i] == kFullWeight && settled_[i] < kFullWeight) {
      reducers_[i].raise = {};
      reducers_[i].told_weight = kFullWeight;
      log_(LogLevel::kInfo, cat("reducer ", name_of_(i), " gets a full share again"));
    }
  }
  weights_ = settled_ = weights;
  state_ = State::kSteady;
}

}  // namespace allsum::client
