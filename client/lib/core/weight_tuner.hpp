#pragma once

#include <functional>
#include <string>
#include <vector>

#include "client/lib/core/backoff.hpp"
#include "client/lib/core/rate_sampler.hpp"
#include "common/base/log_level.hpp"
#include "proto/plan.hpp"

namespace allsum::client {

// Sets each reducer's weight, so that a slow one gets a smaller share of the chunks. Only rank 0 runs it.
//
// Chunks queue at the bottleneck, so their waiting times show which reducer lags, and its rate meanwhile is
// its capacity. They do not show how much more the others could carry, so that is found by a trial:
//
//   steady --(one lags)--> without it --> with a weight fitted to its capacity --> keep the best
//
//   steady --(time to see whether a slow one has recovered)--> raising, while it keeps up
//
// A trial that gains nothing is undone, and the next waits twice as long.
class WeightTuner {
 public:
  using Log = std::function<void(LogLevel, const std::string&)>;

  using NameOf = std::function<std::string(size_t slot)>;

  WeightTuner(NameOf name_of, Log log) : name_of_(std::move(name_of)), log_(std::move(log)) {}

  bool is_steady() const { return state_ == State::kSteady; }
  // What the pool should run with, by slot.
  const proto::Weights& weights() const { return weights_; }
  // The sample must have been taken with weights().
  void on_sample(const RateSample& sample, Time now);
  // A reducer came or went, so what a trial has measured so far no longer compares.
  void on_pool_changed(size_t slots);
  // Another reducer has taken the slot, and starts with a full share.
  void forget(size_t slot);

 private:
  enum class State { kSteady, kWithout, kFitted, kRaising };

  struct PerReducer {
    int lagging_for = 0;  // samples in a row
    bool is_on_trial = false;
    uint8_t told_weight = proto::kFullWeight;  // the least in the log since it last had a full share
    double rate_before_trial = 0;              // its own
    Backoff trial;
    double rate_at_trial = 0;  // the job's, when a trial of this reducer last gained nothing
    Backoff raise;
  };

  bool start_trial(const RateSample& sample, Time now);
  bool widen_trial();
  bool fit(double rate);
  void end_trial(Time now);
  bool judge_raise(double rate, Time now);
  void raise(Time now);
  void settle(const proto::Weights& weights);

  NameOf name_of_;
  Log log_;
  std::vector<PerReducer> reducers_;
  proto::Weights weights_;
  proto::Weights settled_;
  double settled_rate_ = 0;

  State state_ = State::kSteady;
  proto::Weights best_;
  double best_rate_ = 0;
};

}  // namespace allsum::client
