#pragma once

#include <string>
#include <string_view>

namespace allsum::config {

// One line, without its newline, as Cloud Logging reads it. `severity` is DEBUG, INFO, WARNING or ERROR.
std::string json_log_line(std::string_view severity, std::string_view message);

}  // namespace allsum::config
