#include "common/base/text.hpp"

#include <fmt/ranges.h>
#include <utf8/unchecked.h>

#include <algorithm>
#include <array>

namespace allsum {
namespace {

// The length of the printable character that starts `text`, or 0 if there is none.
size_t printable_length(std::string_view text) {
  const std::string_view longest = text.substr(0, 4);
  if (utf8::find_invalid(longest.begin(), longest.end()) == longest.begin()) return 0;
  const char* end = text.data();
  const uint32_t code = utf8::unchecked::next(end);
  const bool is_control = code < 0x20 || (code >= 0x7f && code < 0xa0);
  const bool breaks_or_reorders = (code >= 0x2028 && code <= 0x202e) || (code >= 0x2066 && code <= 0x2069);
  return is_control || breaks_or_reorders ? 0 : end - text.data();
}

}  // namespace

std::string printable(std::string_view text) {
  std::string result;
  while (!text.empty()) {
    const size_t length = printable_length(text);
    if (length == 0) result += fmt::format("\\x{:02x}", static_cast<unsigned char>(text[0]));
    result += text.substr(0, length);
    text.remove_prefix(std::max<size_t>(length, 1));
  }
  return result;
}

std::string quote(std::string_view text) {
  std::string escaped;
  for (const char c : text) {
    if (c == '"' || c == '\\') escaped += '\\';
    escaped += c;
  }
  return cat("\"", printable(escaped), "\"");
}

std::string to_hex(std::span<const uint8_t> bytes) { return fmt::format("{:02x}", fmt::join(bytes, "")); }

std::string format_bytes(uint64_t bytes) {
  constexpr std::array kUnits = {" bytes", " KiB", " MiB", " GiB", " TiB", " PiB", " EiB"};
  auto value = static_cast<double>(bytes);
  size_t unit = 0;
  for (; value >= 1024; ++unit) value /= 1024;
  return fmt::format("{:.4g}{}", value, kUnits[unit]);
}

std::string format_seconds(std::chrono::duration<double> time) {
  return fmt::format("{:.6g} s", time.count());
}

}  // namespace allsum
