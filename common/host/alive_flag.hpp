#pragma once

#include <pthread.h>

#include <atomic>

namespace allsum::host {

// In shared memory: shows the other ranks of a host that this one has gone, even by SIGKILL. It is a robust
// mutex, which the kernel marks when its holder dies, and which a forked child does not keep held.
class AliveFlag {
 public:
  // Once, on zero bytes, before another process sees them.
  void initialise();

  // One thread must call both. If that thread ends in between, the rank counts as gone.
  void raise() { pthread_mutex_lock(&mutex_); }
  void lower();

  // For the other ranks.
  bool is_gone();

 private:
  pthread_mutex_t mutex_;
  std::atomic<bool> gone_;
};

}  // namespace allsum::host
