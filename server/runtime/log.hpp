// The reducer's log, on standard error.
#pragma once

#include <array>
#include <string>

#include "common/base/log_level.hpp"

namespace allsum::server {

inline constexpr std::array kLogLevelNames = {"debug", "info", "warning", "error"};

void set_log_level(LogLevel least);
// One JSON object a line, as Cloud Logging reads them.
void set_log_json(bool json);
// Drops the line, and counts it, if standard error is full.
void log(LogLevel level, std::string line);
// Says why the program is about to exit. This line is never dropped.
void log_fatal(const std::string& reason);

}  // namespace allsum::server
