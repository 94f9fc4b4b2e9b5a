#include "common/config/json_log.hpp"

#include <nlohmann/json.hpp>

namespace allsum::config {

std::string json_log_line(std::string_view severity, std::string_view message,
                          std::chrono::system_clock::time_point when) {
  using namespace std::chrono_literals;
  const auto time = when.time_since_epoch();
  const nlohmann::ordered_json line = {{"severity", severity},
                                       {"message", message},
                                       {"timestampSeconds", time / 1s},
                                       {"timestampNanos", time % 1s / 1ns}};
  return line.dump(-1, ' ', false, nlohmann::json::error_handler_t::replace);
}

}  // namespace allsum::config
