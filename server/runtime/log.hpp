// The reducer's log, on standard error.
#pragma once

#include <string>

#include "server/core/host.hpp"

namespace allsum::server {

void set_log_level(Level least);
void log(Level level, const std::string& line);
// At any level: programs that start a reducer wait for these lines.
void announce(const std::string& line);

}  // namespace allsum::server
