#include "client/lib/runtime/exit_hook.hpp"

#include <cstdlib>
#include <utility>
#include <vector>

#include "common/config/per_process.hpp"
#include "common/net/handshake.hpp"

namespace allsum::client {
namespace {

struct ExitList {
  std::vector<Communicator*> communicators;
  bool hooked = false;
  bool closed = false;
};

constinit config::PerProcess<ExitList> exit_list;

void close_all() {
  const auto list = exit_list.lock();
  // A forked child runs its parent's exit hook as well as its own.
  if (std::exchange(list->closed, true)) return;
  // All are told before any is waited for, so that the waits overlap.
  for (Communicator* communicator : list->communicators) communicator->begin_exit();
  for (Communicator* communicator : list->communicators) communicator->finish_exit();
}

}  // namespace

void add_to_exit_hook(Communicator& communicator) {
  const auto list = exit_list.lock();
  net::initialise_openssl();  // exit hooks run in reverse order, and ours may dial
  if (!list->hooked) list->hooked = std::atexit(close_all) == 0;
  list->communicators.push_back(&communicator);
}

void remove_from_exit_hook(Communicator& communicator) {
  std::erase(exit_list.lock()->communicators, &communicator);
}

}  // namespace allsum::client
