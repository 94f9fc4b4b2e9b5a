// Process-wide state in a library whose host may fork at any moment.
//
// A forked child has only the thread that forked, so a mutex that another thread held stays locked there for
// ever. Taking the mutexes before each fork would need an order among them, and would make the fork wait for
// the host's own log callback. So the child leaves its parent's state alone and starts its own.
#pragma once

#include <atomic>
#include <cstdint>
#include <memory>
#include <mutex>
#include <variant>

namespace allsum::config {

// A number that changes in a forked child, which has none of its parent's threads or connections.
uint64_t fork_generation();

// A T and its mutex, made on first use in each process and never destroyed, since threads and the host's
// static destructors may outlive exit(). Declare it constinit: a fork can also catch the guard of a
// function-local static.
template <class T>
class PerProcess {
  struct State {
    uint64_t generation = fork_generation();
    std::mutex mutex;
    T value{};
  };

 public:
  class Locked {
   public:
    explicit Locked(State& state) : lock_(state.mutex), value_(&state.value) {}
    T& operator*() const { return *value_; }
    T* operator->() const { return value_; }

   private:
    std::lock_guard<std::mutex> lock_;
    T* value_;
  };

  Locked lock() {
    State* state = state_;
    if (state == nullptr || state->generation != fork_generation()) {
      auto fresh = std::make_unique<State>();
      if (state_.compare_exchange_strong(state, fresh.get())) state = fresh.release();
    }
    return Locked(*state);
  }

 private:
  std::atomic<State*> state_ = nullptr;
};

// A mutex for data that a forked child inherits. That data must change by single atomic stores, since the
// child may see it at any moment.
using PerProcessMutex = PerProcess<std::monostate>;

}  // namespace allsum::config
