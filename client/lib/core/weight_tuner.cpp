#include "client/lib/core/weight_tuner.hpp"

#include <algorithm>
#include <cmath>
#include <limits>

#include "common/base/text.hpp"

namespace allsum::client {
namespace {

using namespace std::chrono_literals;
using proto::kFullWeight;

constexpr int kSamplesToConfirm = 2;
constexpr double kCut = 0.25;
constexpr int kMostCuts = 4;
// The part of its capacity that a slow reducer is given. At its very limit it would queue, and hold up the
// others' sums.
constexpr double kHeadroom = 0.85;
// Rates closer than this differ by chance.
constexpr double kClearGain = 1.08;
constexpr Duration kFirstDelay = 5s;
constexpr Duration kLongestDelay = 5min;

double rate_of(uint64_t bytes, const RateSample& sample) {
  return static_cast<double>(bytes) / Seconds(sample.time).count();
}

double rate_of(const RateSample& sample) {
  uint64_t bytes = 0;
  for (const RateSample::PerReducer& reducer : sample.reducers) bytes += reducer.bytes;
  return rate_of(bytes, sample);
}

double mean_wait(const RateSample::PerReducer& reducer) {
  return Seconds(reducer.waited).count() / static_cast<double>(std::max<uint64_t>(reducer.timed_chunks, 1));
}

// The mean wait beyond which a reducer lags. It is well over the quickest one's, and the excess must be
// queueing, not the network's round trip.
double lag_threshold(const RateSample& sample) {
  constexpr uint64_t kEnoughChunks = 4;
  double least = std::numeric_limits<double>::infinity();
  for (const RateSample::PerReducer& reducer : sample.reducers) {
    if (reducer.timed_chunks >= kEnoughChunks) least = std::min(least, mean_wait(reducer));
  }
  return std::max(1.5 * least, 3 * least - 2 * Seconds(sample.round_trip).count());
}

// Scales the weights so that the highest of a reducer that took part in the sample is kFullWeight.
proto::Weights normalised(const std::vector<double>& weights, const RateSample& sample) {
  double fastest = 1e-9;
  for (size_t i = 0; i < weights.size(); ++i) {
    if (sample.reducers[i].bytes > 0) fastest = std::max(fastest, weights[i]);
  }
  proto::Weights result;
  for (const double weight : weights)
    result.push_back(
        static_cast<uint8_t>(std::clamp<double>(std::round(weight / fastest * kFullWeight), 1, kFullWeight)));
  return result;
}

}  // namespace

void WeightTuner::Backoff::extend(Time now) {
  delay = std::clamp(2 * delay, kFirstDelay, kLongestDelay);
  until = now + delay;
}

WeightTuner::WeightTuner(std::span<const std::string> addresses, Log log)
    : addresses_(addresses),
      log_(std::move(log)),
      reducers_(addresses.size()),
      weights_(addresses.size(), kFullWeight),
      settled_(weights_) {}

void WeightTuner::on_pool_changed() {
  state_ = State::kSteady;
  weights_ = settled_;
  for (PerReducer& reducer : reducers_) reducer.lagging_for = 0;
}

void WeightTuner::on_sample(const RateSample& sample, Time now) {
  const double threshold = lag_threshold(sample);
  for (size_t i = 0; i < reducers_.size(); ++i)
    reducers_[i].lagging_for = mean_wait(sample.reducers[i]) > threshold
                                   ? std::min(reducers_[i].lagging_for + 1, kSamplesToConfirm)
                                   : 0;
  const double rate = rate_of(sample);
  if (state_ == State::kSteady) return look_for_lag(sample, now);
  if (state_ == State::kRaising) return judge_raise(rate, now);

  // The fitted weights rest on a measurement and the cut ones do not, so they win a near tie.
  if (rate * (state_ == State::kFitting ? 1.02 : 1) > best_rate_) {
    best_ = weights_;
    best_rate_ = rate;
  }
  if (state_ == State::kFitting) return end_trial(now);
  const auto still_lags = [](const PerReducer& reducer) {
    return reducer.capacity > 0 && reducer.lagging_for > 0;
  };
  if (cuts_ < kMostCuts && std::ranges::any_of(reducers_, still_lags)) return cut(sample);
  fit(sample);
}

void WeightTuner::look_for_lag(const RateSample& sample, Time now) {
  const double rate = rate_of(sample);
  bool is_confirmed = false;
  bool another_could_help = false;
  for (size_t i = 0; i < reducers_.size(); ++i) {
    is_confirmed = is_confirmed || reducers_[i].lagging_for >= kSamplesToConfirm;
    another_could_help = another_could_help || (reducers_[i].lagging_for == 0 && weights_[i] == kFullWeight &&
                                                sample.reducers[i].bytes > 0);
  }
  if (now < trial_.until || !is_confirmed || !another_could_help) {
    settled_rate_ = rate;
    return raise(now);
  }
  // A trial must beat the better of the last two samples, so that it does not take credit for the end of a
  // bad moment.
  best_rate_ = kClearGain * std::max(rate, settled_rate_);
  best_ = settled_;
  cuts_ = 0;
  // Reducers with a lowered weight are cut too, and later fitted to the rate that they have now.
  for (size_t i = 0; i < reducers_.size(); ++i)
    reducers_[i].capacity =
        weights_[i] < kFullWeight ? rate_of(sample.reducers[i].bytes, sample) / kHeadroom : 0;
  cut(sample);
}

void WeightTuner::cut(const RateSample& sample) {
  std::vector<double> weights(weights_.begin(), weights_.end());
  for (size_t i = 0; i < weights.size(); ++i) {
    PerReducer& reducer = reducers_[i];
    // A reducer that takes over a slow one's load may queue for a moment, so its first cut takes two samples.
    const int enough = reducer.capacity > 0 ? 1 : kSamplesToConfirm;
    if (reducer.lagging_for >= enough) reducer.capacity = rate_of(sample.reducers[i].bytes, sample);
    if (reducer.capacity > 0) weights[i] *= kCut;
  }
  weights_ = normalised(weights, sample);
  state_ = State::kCutting;
  ++cuts_;
}

void WeightTuner::fit(const RateSample& sample) {
  std::vector<double> weights(weights_.begin(), weights_.end());
  for (size_t i = 0; i < weights.size(); ++i) {
    const double moved = rate_of(sample.reducers[i].bytes, sample);
    if (reducers_[i].capacity > 0 && moved > 0) weights[i] *= kHeadroom * reducers_[i].capacity / moved;
  }
  weights_ = normalised(weights, sample);
  state_ = State::kFitting;
}

void WeightTuner::end_trial(Time now) {
  if (best_ == settled_) {
    trial_.extend(now);
  } else {
    trial_ = {};
  }
  settle(best_, now);
}

// Doubles the weight of each slow reducer whose back-off has passed.
void WeightTuner::raise(Time now) {
  for (size_t i = 0; i < weights_.size(); ++i) {
    if (now >= reducers_[i].raise.until)
      weights_[i] = static_cast<uint8_t>(std::min<int>(2 * weights_[i], kFullWeight));
  }
  state_ = weights_ != settled_ ? State::kRaising : State::kSteady;
}

void WeightTuner::judge_raise(double rate, Time now) {
  const auto lags = [this](size_t i) { return weights_[i] != settled_[i] && reducers_[i].lagging_for > 0; };
  bool any_lags = false;
  for (size_t i = 0; i < weights_.size(); ++i) any_lags = any_lags || lags(i);
  if (!any_lags && rate * kClearGain >= settled_rate_) {
    settle(proto::Weights(weights_), now);
    settled_rate_ = std::max(settled_rate_, rate);
    raise(now);
    return;
  }
  // A raised reducer that lagged hides how the others would have done, so only it backs off.
  for (size_t i = 0; i < weights_.size(); ++i) {
    if (any_lags ? lags(i) : weights_[i] != settled_[i]) reducers_[i].raise.extend(now);
  }
  settle(settled_, now);
}

void WeightTuner::settle(const proto::Weights& weights, Time now) {
  for (size_t i = 0; i < weights.size(); ++i) {
    PerReducer& reducer = reducers_[i];
    reducer.lagging_for = 0;
    if (weights[i] < settled_[i]) {
      reducer.raise.extend(now);
      log_(LogLevel::kWarning, cat("reducer ", addresses_[i], " is slow; it gets ",
                                   std::lround(100.0 * weights[i] / kFullWeight), "% of a full share"));
    } else if (weights[i] == kFullWeight && settled_[i] < kFullWeight) {
      reducer.raise = {};
      log_(LogLevel::kInfo, cat("reducer ", addresses_[i], " gets a full share again"));
    }
  }
  weights_ = settled_ = weights;
  state_ = State::kSteady;
}

}  // namespace allsum::client
