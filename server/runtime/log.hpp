// The reducer's log, on standard error.
#pragma once

#include <string>

#include "server/core/control_io.hpp"

namespace allsum::server {

void set_log_level(LogLevel least);
// One JSON object a line, as Cloud Logging reads them.
void set_log_json(bool json);
void log(LogLevel level, const std::string& line);
// At any level: programs that start a reducer wait for these lines.
void announce(const std::string& line);
// Why the program cannot start, or go on.
void log_fatal(const std::string& reason);

}  // namespace allsum::server
