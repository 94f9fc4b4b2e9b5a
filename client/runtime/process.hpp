// The process's communicators, and what becomes of them when it exits or forks.
#pragma once

#include "client/runtime/communicator.hpp"

namespace allsum::client {

// An enrolled communicator is closed when the process exits, so that a slower rank still gets its last
// results.
void enrol(Communicator& communicator);
void withdraw(Communicator& communicator);

// Changes in a forked child, which has none of its parent's threads or connections.
uint64_t fork_generation();

}  // namespace allsum::client
