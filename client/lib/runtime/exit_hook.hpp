// The process's communicators, and what becomes of them when it exits or forks.
#pragma once

#include "client/lib/runtime/communicator.hpp"
#include "common/config/per_process.hpp"

namespace allsum::client {

// An enrolled communicator is closed when the process exits, so that a slower rank still gets its last
// results.
void add_to_exit_hook(Communicator& communicator);
void remove_from_exit_hook(Communicator& communicator);

using config::fork_generation;

}  // namespace allsum::client
