#pragma once

#include <sys/syscall.h>
#include <unistd.h>

#include <atomic>
#include <fstream>

#include "common/base/text.hpp"
#include "common/base/time.hpp"

namespace allsum::net {

// How long one thread has had work to do. Any thread may read it.
class ThreadTimes {
 public:
  struct Reading {
    Duration running;
    Duration waiting;  // for a core
  };

  void follow_this_thread() { id_ = syscall(SYS_gettid); }

  // Both are 0 where the kernel does not say.
  Reading read() const {
    int64_t running = 0;
    int64_t waiting = 0;
    std::ifstream(cat("/proc/self/task/", id_.load(), "/schedstat")) >> running >> waiting;
    return {Duration(running), Duration(waiting)};
  }

 private:
  std::atomic<int64_t> id_ = 0;
};

}  // namespace allsum::net
