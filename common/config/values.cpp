#include "common/config/values.hpp"

#include <charconv>
#include <cmath>
#include <optional>
#include <stdexcept>

#include "common/base/text.hpp"

namespace allsum::config {
namespace {

struct Quantity {
  double number;
  std::string unit;
};

// from_chars, unlike strtod, ignores the host process's locale.
std::optional<Quantity> split_quantity(std::string_view text) {
  text = trim(text);
  double number = 0;
  const auto [rest, error] = std::from_chars(text.begin(), text.end(), number);
  if (error != std::errc() || !std::isfinite(number) || std::signbit(number)) return std::nullopt;
  return Quantity{number, lower_case(trim({rest, text.end()}))};
}

std::optional<double> bytes_per(std::string_view unit) {
  if (unit.empty() || unit == "b") return 1;
  const size_t power = std::string_view("kmgt").find(unit[0]);
  unit.remove_prefix(1);
  if (power == std::string_view::npos || !(unit.empty() || unit == "b" || unit == "i" || unit == "ib")) {
    return std::nullopt;
  }
  return std::pow(1024.0, power + 1);
}

std::optional<double> seconds_per(std::string_view unit) {
  if (unit.empty() || unit == "s") return 1;
  if (unit == "ms") return 1e-3;
  if (unit == "m" || unit == "min") return 60;
  if (unit == "h") return 3600;
  return std::nullopt;
}

}  // namespace

std::string_view trim(std::string_view text) {
  constexpr std::string_view kSpace = " \t\r\n";
  const size_t first = text.find_first_not_of(kSpace);
  if (first == std::string_view::npos) return {};
  return text.substr(first, text.find_last_not_of(kSpace) - first + 1);
}

std::string lower_case(std::string_view text) {
  std::string result(text);
  for (char& c : result) {
    if (c >= 'A' && c <= 'Z') c = static_cast<char>(c - 'A' + 'a');
  }
  return result;
}

void reject(std::string_view name, std::string_view text, std::string_view expected) {
  throw std::invalid_argument(cat(name, " is ", quote(text.substr(0, 200)), "; expected ", expected));
}

int64_t parse_integer(std::string_view name, std::string_view text, int64_t least, int64_t most) {
  const std::string_view digits = trim(text);
  int64_t value = 0;
  const auto [rest, error] = std::from_chars(digits.begin(), digits.end(), value);
  if (error != std::errc() || rest != digits.end() || value < least || value > most) {
    reject(name, text, cat("a whole number from ", least, " to ", most));
  }
  return value;
}

uint64_t parse_bytes(std::string_view name, std::string_view text) {
  const auto quantity = split_quantity(text);
  const auto scale = quantity ? bytes_per(quantity->unit) : std::nullopt;
  const double bytes = scale ? quantity->number * *scale : 0;
  if (!scale || bytes > 0x1p53 || (*scale == 1 && bytes != std::floor(bytes))) {
    reject(name, text, "a size such as 4096, 64K, 16M or 1.5G");
  }
  return static_cast<uint64_t>(bytes);
}

std::chrono::duration<double> parse_duration(std::string_view name, std::string_view text) {
  const auto quantity = split_quantity(text);
  const auto scale = quantity ? seconds_per(quantity->unit) : std::nullopt;
  const double seconds = scale ? quantity->number * *scale : 0;
  if (seconds <= 0 || seconds > 1e9) reject(name, text, "seconds above zero, or a time such as 250ms or 10m");
  return std::chrono::duration<double>(seconds);
}

bool parse_switch(std::string_view name, std::string_view text) {
  const std::string word = lower_case(trim(text));
  if (word == "1" || word == "true" || word == "yes" || word == "on") return true;
  if (word == "0" || word == "false" || word == "no" || word == "off") return false;
  reject(name, text, "1 or 0");
}

}  // namespace allsum::config
