#include "client/lib/runtime/process.hpp"

#include <cstdlib>
#include <utility>
#include <vector>

#include "common/net/handshake.hpp"

namespace allsum::client {
namespace {

struct Roll {
  std::vector<Communicator*> communicators;
  bool hooked = false;
  bool closed = false;
};

constinit config::PerProcess<Roll> process_roll;

void close_all() {
  const auto roll = process_roll.lock();
  // A forked child runs its parent's exit hook as well as its own.
  if (std::exchange(roll->closed, true)) return;
  // All are told before any is waited for, so that the waits overlap.
  for (Communicator* communicator : roll->communicators) communicator->begin_exit();
  for (Communicator* communicator : roll->communicators) communicator->finish_exit();
}

}  // namespace

void enrol(Communicator& communicator) {
  const auto roll = process_roll.lock();
  net::initialise_openssl();  // exit hooks run in reverse order, and ours may dial
  if (!roll->hooked) roll->hooked = std::atexit(close_all) == 0;
  roll->communicators.push_back(&communicator);
}

void withdraw(Communicator& communicator) { std::erase(process_roll.lock()->communicators, &communicator); }

}  // namespace allsum::client
