#include "common/net/thread.hpp"

#include <pthread.h>

#include <cfenv>
#include <csignal>
#include <utility>

namespace allsum::net {
namespace {

// A new thread inherits its mask, so blocking here leaves no moment at which it could take a signal.
class BlockedSignals {
 public:
  BlockedSignals() {
    sigset_t blocked;
    sigfillset(&blocked);
    for (const int fault : {SIGSEGV, SIGBUS, SIGFPE, SIGILL}) sigdelset(&blocked, fault);
    pthread_sigmask(SIG_SETMASK, &blocked, &before_);
  }
  BlockedSignals(const BlockedSignals&) = delete;
  BlockedSignals& operator=(const BlockedSignals&) = delete;
  ~BlockedSignals() { pthread_sigmask(SIG_SETMASK, &before_, nullptr); }

 private:
  sigset_t before_{};
};

}  // namespace

std::thread start_thread(const char* name, std::function<void()> body) {
  const BlockedSignals blocked;
  return std::thread([name, body = std::move(body)] {
    pthread_setname_np(pthread_self(), name);
    std::fesetenv(FE_DFL_ENV);
    body();
  });
}

}  // namespace allsum::net
