#pragma once

#include <array>
#include <cstdint>
#include <optional>

#include "client/lib/core/backoff.hpp"
#include "proto/plan.hpp"

namespace allsum::client {

// Finds a plan's capacity, which decides how much the colocated reducers take from the spare ones. Nothing
// but the job's rate shows whether the workers' links or the pool's are full, so it climbs that: it tries a
// step down or up, keeps it or not, and takes longer steps while they pay. Only rank 0 runs it.
class CapacityTuner {
 public:
  uint16_t capacity() const { return capacity_; }
  bool is_on_trial() const { return capacity_ != settled_; }

  // `rate` was measured with capacity(). From the capacity `enough` on, the colocated reducers get nothing.
  void on_sample(double rate, uint16_t enough, Time now);
  // Something else has changed the rate, so what was measured so far no longer compares.
  void restart(Time now);
  // The capacity has been measured in another way, so trials can wait.
  void settle_on(uint16_t capacity, Time now);
  // The pool has gained a reducer, so earlier trials say nothing.
  void end_pauses() { backoffs_ = {}; }

 private:
  enum Direction { kDown, kUp };

  void start_trial(uint16_t enough, Time now);
  void end_trial(bool has_paid, double rate, Time now);
  void switch_to(uint16_t capacity);

  uint16_t capacity_ = proto::kLinkCapacity;
  int samples_ = 0;   // with that capacity, since the last verdict
  double total_ = 0;  // of their rates

  uint16_t settled_ = capacity_;
  double settled_rate_ = 0;
  Direction direction_ = kDown;
  int steps_ = 1;  // that the next trial takes
  std::array<Backoff, 2> backoffs_;
  std::optional<Time> first_sample_at_;
  double rate_at_trial_ = 0;  // when a step down last gained nothing
  bool is_measured_ = false;  // and not tried since; the best rate so far then stands for that one
};

}  // namespace allsum::client
