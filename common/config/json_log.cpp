#include "common/config/json_log.hpp"

#include <chrono>
#include <nlohmann/json.hpp>

namespace allsum::config {

std::string json_log_line(std::string_view severity, std::string_view message) {
  using namespace std::chrono_literals;
  const auto time = std::chrono::system_clock::now().time_since_epoch();
  const nlohmann::ordered_json line = {{"severity", severity},
                                       {"message", message},
                                       {"timestampSeconds", time / 1s},
                                       {"timestampNanos", time % 1s / 1ns}};
  return line.dump(-1, ' ', false, nlohmann::json::error_handler_t::replace);
}

}  // namespace allsum::config
