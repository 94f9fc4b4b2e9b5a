#include "common/config/per_process.hpp"

#include <pthread.h>

namespace allsum::config {
namespace {

std::atomic<uint64_t> generation = 0;

// At load, so that no fork can come between the first use and the hook.
[[gnu::constructor]] void count_forks() {
  pthread_atfork(nullptr, nullptr, [] { ++generation; });
}

}  // namespace

uint64_t fork_generation() { return generation; }

}  // namespace allsum::config
