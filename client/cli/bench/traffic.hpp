// The bytes that went to each reducer, of a pool that may change and that ranks may list differently.
#pragma once

#include <allsum/allsum.hpp>
#include <vector>

#include "client/cli/bench/backend.hpp"

namespace allsum::cli {

// What all ranks have moved between `before` and `after`, by rank 0's list. Every rank must call it.
std::vector<ReducerTraffic> sum_traffic(Communicator& all_ranks, const std::vector<ReducerTraffic>& before,
                                        const std::vector<ReducerTraffic>& after);

void add_traffic(std::vector<ReducerTraffic>& total, const std::vector<ReducerTraffic>& more);

}  // namespace allsum::cli
