// Asserts, in debug builds, that an object is used by one thread only. Under NDEBUG it checks nothing.
#pragma once

#include <atomic>
#include <cstdio>
#include <cstdlib>
#include <source_location>
#include <thread>

namespace allsum {

class ThreadChecker {
 public:
  ThreadChecker() = default;
  // A copied or moved object starts with no owner.
  ThreadChecker(const ThreadChecker& /*other*/) noexcept {}
  ThreadChecker& operator=(const ThreadChecker& /*other*/) noexcept {
    owner_.store({}, std::memory_order_relaxed);
    return *this;
  }

  // The first thread to call this becomes the owner. A call from any other aborts the process.
  void check([[maybe_unused]] std::source_location caller = std::source_location::current()) const {
#ifndef NDEBUG
    std::thread::id owner;
    const std::thread::id self = std::this_thread::get_id();
    // Relaxed, so that the check adds no ordering that would hide a race from ThreadSanitizer.
    if (owner_.compare_exchange_strong(owner, self, std::memory_order_relaxed) || owner == self) return;
    std::fprintf(stderr, "allsum: %s was called on a thread that does not own the object\n",
                 caller.function_name());
    std::abort();
#endif
  }

 private:
  mutable std::atomic<std::thread::id> owner_;
};

}  // namespace allsum
