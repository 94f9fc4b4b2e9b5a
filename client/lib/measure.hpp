#pragma once

#include <optional>

#include "client/lib/group.hpp"

namespace allsum::client {

// allsum_comm_measure. Gives nothing if the group has failed.
std::optional<double> measure(Group& group, double link_rate, size_t in_flight, Seconds least);

}  // namespace allsum::client
