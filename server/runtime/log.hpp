// The reducer's log, on standard error. A thread of its own writes it, so that a collector that has stopped
// reading cannot delay heartbeats.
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
// Waits a short time for the queued lines to be written. Nothing may be logged afterwards.
void close_log();

}  // namespace allsum::server
