#pragma once

#include <functional>
#include <future>
#include <thread>

#include "common/net/thread.hpp"

namespace allsum::cuda {

// Runs a check every 100 ms on a thread of its own, so that the check may block.
class PeriodicThread {
 public:
  explicit PeriodicThread(std::function<void()> check)
      : thread_(net::start_thread(
            "allsum-watchdog", [check = std::move(check), stopped = stop_.get_future().share()] {
              while (stopped.wait_for(std::chrono::milliseconds(100)) == std::future_status::timeout) check();
            })) {}
  PeriodicThread(const PeriodicThread&) = delete;
  PeriodicThread& operator=(const PeriodicThread&) = delete;

  ~PeriodicThread() {
    stop_.set_value();
    thread_.join();
  }

 private:
  std::promise<void> stop_;
  std::thread thread_;
};

}  // namespace allsum::cuda
