// Simulated time. Each thread of the real runtime is an Actor, and one actor runs at a time.
#pragma once

#include <algorithm>
#include <cstdint>
#include <functional>
#include <initializer_list>
#include <vector>

#include "common/base/time.hpp"

namespace allsum::sim {

using namespace std::chrono_literals;

inline constexpr Time kNever = 100000h;  // also a length of time, and safe to add to

// SplitMix64. The standard distributions differ between libraries, and a seed must replay anywhere.
class Random {
 public:
  explicit Random(uint64_t seed) : state_(seed) { state_ = next(); }

  uint64_t next() {
    uint64_t value = state_ += 0x9e3779b97f4a7c15;
    value = (value ^ value >> 30) * 0xbf58476d1ce4e5b9;
    value = (value ^ value >> 27) * 0x94d049bb133111eb;
    return value ^ value >> 31;
  }
  size_t below(size_t end) { return static_cast<size_t>(static_cast<__uint128_t>(next()) * end >> 64); }
  size_t between(size_t least, size_t most) { return least + below(most - least + 1); }
  Duration up_to(Duration most) { return Duration(below(most.count() + 1)); }
  bool one_in(size_t odds) { return below(odds) == 0; }
  template <class T>
  T pick(std::initializer_list<T> choices) {
    return choices.begin()[below(choices.size())];
  }

 private:
  uint64_t state_;
};

class Actor;

struct Clock {
  explicit Clock(uint64_t seed) : random(seed) {}

  // Runs the actor that is due first. False if none is due by `limit`.
  bool step(Time limit);

  Time now{};
  Random random;
  std::vector<Actor*> actors;
};

class Actor {
 public:
  // It starts up to `lag` late each time, which makes some machines slow and shuffles the order of events.
  Actor(Clock& clock, Duration lag, std::function<void()> body)
      : clock_(clock), lag_(lag), body_(std::move(body)) {
    clock.actors.push_back(this);
  }
  Actor(const Actor&) = delete;
  Actor& operator=(const Actor&) = delete;

  // Only the earliest wake-up is kept, so each run of the body must look at all that it waits for.
  void wake_at(Time time) {
    time = std::max({time, clock_.now, frozen_until_});
    if (time < due_) due_ = std::min(due_, time + clock_.random.up_to(lag_));
  }
  void wake() { wake_at(clock_.now); }
  void freeze_until(Time time) {
    frozen_until_ = time;
    due_ = kNever;
    wake();
  }

 private:
  friend struct Clock;

  Time due_ = kNever;
  Time frozen_until_{};
  Clock& clock_;
  Duration lag_;
  std::function<void()> body_;
};

inline bool Clock::step(Time limit) {
  Actor& first = **std::ranges::min_element(actors, {}, &Actor::due_);
  if (first.due_ > limit) return false;
  now = first.due_;
  first.due_ = kNever;
  first.body_();
  return true;
}

}  // namespace allsum::sim
