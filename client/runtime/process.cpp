#include "client/runtime/process.hpp"

#include <pthread.h>

#include <cstdlib>
#include <mutex>
#include <vector>

namespace allsum::client {
namespace {

struct Roll {
  std::mutex mutex;
  std::vector<Communicator*> communicators;
};

// Never destroyed, since a host's static destructors may still use their communicators.
Roll* roll = nullptr;
std::atomic<uint64_t> generation = 0;

void close_all() {
  const std::lock_guard lock(roll->mutex);
  // All are told before any is waited for, so that the waits overlap.
  for (Communicator* communicator : roll->communicators) communicator->begin_exit();
  for (Communicator* communicator : roll->communicators) communicator->finish_exit();
}

}  // namespace

void enrol(Communicator& communicator) {
  // By now OpenSSL has registered its own exit hook, so ours runs first.
  [[maybe_unused]] static const bool hooked = [] {
    roll = new Roll;
    pthread_atfork([] { roll->mutex.lock(); }, [] { roll->mutex.unlock(); },
                   [] {
                     roll->communicators.clear();
                     ++generation;
                     roll->mutex.unlock();
                   });
    return std::atexit(close_all) == 0;
  }();
  const std::lock_guard lock(roll->mutex);
  roll->communicators.push_back(&communicator);
}

void withdraw(Communicator& communicator) {
  const std::lock_guard lock(roll->mutex);
  std::erase(roll->communicators, &communicator);
}

uint64_t fork_generation() { return generation; }

}  // namespace allsum::client
