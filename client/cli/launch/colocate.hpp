// `allsum run --colocate`: the reducers of a shared pool that run on the workers' own machines.
#pragma once

#include <vector>

#include "common/config/endpoint.hpp"

namespace allsum::cli {

// The entries of ALLSUM_SERVERS that name this machine, of which there is at least one. It waits up to
// ALLSUM_TIMEOUT for names that do not resolve yet.
std::vector<config::Endpoint> entries_on_this_machine();

// Where the reducer that the pool lists as `entry` must listen.
config::Endpoint listening_address(const config::Endpoint& entry);

}  // namespace allsum::cli
