// Formatting for log lines and error messages.
#pragma once

#include <chrono>
#include <cstdint>
#include <span>
#include <string>
#include <string_view>
#include <type_traits>

namespace allsum {

// Joins strings and integers.
template <class... Parts>
std::string cat(const Parts&... parts) {
  std::string result;
  const auto append = [&result](const auto& part) {
    if constexpr (std::is_integral_v<std::remove_cvref_t<decltype(part)>>) {
      result += std::to_string(part);
    } else {
      result += part;
    }
  };
  (append(parts), ...);
  return result;
}

// Text from a user or a peer as one line of valid UTF-8: control characters and stray bytes become \xNN.
std::string printable(std::string_view text);
// The same in double quotes, with quotes and backslashes escaped.
std::string quote(std::string_view text);

// "[::1]" of "[::1]:80"
inline std::string without_port(const std::string& address) { return address.substr(0, address.rfind(':')); }

std::string to_hex(std::span<const uint8_t> bytes);              // "00ff"
std::string format_bytes(uint64_t bytes);                        // "1.5 MiB"
std::string format_seconds(std::chrono::duration<double> time);  // "0.25 s"

}  // namespace allsum
