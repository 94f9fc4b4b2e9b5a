#pragma once

#include "client/lib/runtime/communicator.hpp"

namespace allsum::client {

// A communicator on this list is closed when the process exits, so that a slower rank still gets its last
// results.
void add_to_exit_hook(Communicator& communicator);
void remove_from_exit_hook(Communicator& communicator);

}  // namespace allsum::client
