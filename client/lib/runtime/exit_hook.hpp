#pragma once

#include <cstdlib>
#include <utility>
#include <vector>

#include "client/lib/runtime/communicator.hpp"
#include "common/config/per_process.hpp"

namespace allsum::client {

// Closes its communicator if the process exits, so that a slower rank still gets its last results.
class ExitHook {
 public:
  explicit ExitHook(Communicator& communicator) : communicator_(&communicator) {
    const auto list = exit_list.lock();
    net::initialise_openssl();  // exit hooks run in reverse order, and ours may dial
    if (!list->hooked) list->hooked = std::atexit(close_all) == 0;
    list->communicators.push_back(communicator_);
  }
  ~ExitHook() { std::erase(exit_list.lock()->communicators, communicator_); }

 private:
  struct ExitList {
    std::vector<Communicator*> communicators;
    bool hooked = false;
    bool closed = false;
  };

  static constinit inline config::PerProcess<ExitList> exit_list;

  static void close_all() {
    const auto list = exit_list.lock();
    // A forked child runs its parent's exit hook as well as its own.
    if (std::exchange(list->closed, true)) return;
    // All are told before any is waited for, so that the waits overlap.
    for (Communicator* communicator : list->communicators) communicator->begin_exit();
    for (Communicator* communicator : list->communicators) communicator->wait_until_stopped();
    Context::stop_current(list->communicators.size());
  }

  Communicator* communicator_;
};

}  // namespace allsum::client
