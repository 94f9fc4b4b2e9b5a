#include "common/net/thread.hpp"

#include <pthread.h>

#include <cfenv>
#include <csignal>
#include <utility>

#include "common/base/scope_exit.hpp"

namespace allsum::net {

std::thread start_thread(const char* name, std::function<void()> body) {
  // A new thread inherits its mask, so blocking here leaves no moment at which it could take a signal.
  sigset_t blocked;
  sigset_t before;
  sigfillset(&blocked);
  for (const int fault : {SIGSEGV, SIGBUS, SIGFPE, SIGILL}) sigdelset(&blocked, fault);
  pthread_sigmask(SIG_SETMASK, &blocked, &before);
  const ScopeExit restore([&before] { pthread_sigmask(SIG_SETMASK, &before, nullptr); });
  return std::thread([name, body = std::move(body)] {
    pthread_setname_np(pthread_self(), name);
    std::fesetenv(FE_DFL_ENV);
    body();
  });
}

}  // namespace allsum::net
