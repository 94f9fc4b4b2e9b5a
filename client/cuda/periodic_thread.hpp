#pragma once

#include <chrono>
#include <condition_variable>
#include <functional>
#include <mutex>
#include <thread>

#include "common/net/thread.hpp"

namespace allsum::cuda {

// Runs a check every 100 ms on a thread of its own, so that the check may block.
class PeriodicThread {
 public:
  explicit PeriodicThread(std::function<void()> check)
      : thread_(net::start_thread("allsum-watchdog", [this, check = std::move(check)] {
          while (!wait_for_stop()) check();
        })) {}
  PeriodicThread(const PeriodicThread&) = delete;
  PeriodicThread& operator=(const PeriodicThread&) = delete;

  ~PeriodicThread() {
    {
      const std::lock_guard lock(mutex_);
      stopping_ = true;
    }
    changed_.notify_one();
    thread_.join();
  }

 private:
  bool wait_for_stop() {
    std::unique_lock lock(mutex_);
    return changed_.wait_for(lock, std::chrono::milliseconds(100), [this] { return stopping_; });
  }

  std::mutex mutex_;
  std::condition_variable changed_;
  bool stopping_ = false;
  std::thread thread_;
};

}  // namespace allsum::cuda
