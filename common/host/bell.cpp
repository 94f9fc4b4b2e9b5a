#include "common/host/bell.hpp"

#include <linux/futex.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <ctime>

namespace allsum::host {

// std::atomic::wait works only within a process, and has no time limit.
void Bell::ring() {
  if (state_.exchange(kRung) == kSleeping) syscall(SYS_futex, &state_, FUTEX_WAKE, 1);
}

void Bell::wait(Duration limit) {
  const timespec time{0, limit.count()};
  if (State quiet = kQuiet; state_.compare_exchange_strong(quiet, kSleeping))
    syscall(SYS_futex, &state_, FUTEX_WAIT, kSleeping, &time);
  state_.exchange(kQuiet);
}

}  // namespace allsum::host
