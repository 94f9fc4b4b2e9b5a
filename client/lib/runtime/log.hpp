#pragma once

#include <allsum/allsum.h>

#include <string>

#include "client/lib/core/settings.hpp"
#include "common/base/log_level.hpp"

namespace allsum::client {

void set_log_callback(allsum_log_callback callback, void* user);

// To the callback if there is one. Otherwise to standard error, where info goes only if `print_info` is set.
void log(LogLevel level, const std::string& line, bool print_info = false);
// The same, with the rank in front.
void log(const CoreSettings& settings, LogLevel level, const std::string& line, bool print_info = false);

}  // namespace allsum::client
