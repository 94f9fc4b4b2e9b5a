#pragma once

#include <functional>
#include <stop_token>
#include <thread>

#include "common/net/thread.hpp"

namespace allsum::cuda {

// A std::jthread that is started by net::start_thread. Declare it after the members that its body uses.
class ScopedThread {
 public:
  ScopedThread(const char* name, const std::function<void(const std::stop_token&)>& body)
      : thread_(net::start_thread(name, std::bind_front(body, stop_.get_token()))) {}
  ~ScopedThread() {
    stop_.request_stop();
    thread_.join();
  }

 private:
  std::stop_source stop_;
  std::thread thread_;
};

}  // namespace allsum::cuda
