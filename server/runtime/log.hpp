// The reducer's log, on standard error.
#pragma once

#include <string>

#include "common/base/log_level.hpp"

namespace allsum::server {

void set_log_level(LogLevel least);
// One JSON object a line, as Cloud Logging reads them.
void set_log_json(bool json);
void log(LogLevel level, const std::string& line);
// Logs at info level, whatever level is set. It is for lines that other programs may wait for.
void announce(const std::string& line);
// Says why the program is about to exit.
void log_fatal(const std::string& reason);

}  // namespace allsum::server
