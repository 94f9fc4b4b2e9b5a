#pragma once

#include <string>

#include "proto/snapshot.hpp"

namespace allsum::server {

// The body of /metrics, in Prometheus' text format.
std::string prometheus_text(const proto::Snapshot& snapshot);

}  // namespace allsum::server
