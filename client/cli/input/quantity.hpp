// Numbers as people type them, with thousands separators and decimal commas. Units are common/config/values'.
// Each parser throws std::invalid_argument with one line that starts with `name`.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>

namespace allsum::cli {

// How to read 1.600 and 1,600, the only forms that do not show which mark is the decimal one.
enum class Marks {
  kTyped,         // as 1.6, and as an error
  kDecimalPoint,  // as 1.6 and 1600
  kDecimalComma,  // as 1600 and 1.6
  kUnknown        // both as errors
};

inline constexpr std::string_view kDigits = "0123456789";

inline bool ends_in_digit(std::string_view text) {
  return !text.empty() && text.back() >= '0' && text.back() <= '9';
}
// Whether the first number in `typed` has `mark` where it can only be the decimal mark.
bool needs_decimal_mark(char mark, std::string_view typed);
// `typed` with its number in the form of a C literal: "1.234,5 Mbit/s" gives "1234.5 Mbit/s".
std::string with_plain_number(std::string_view name, std::string_view typed, Marks marks = Marks::kTyped);

uint64_t parse_size(std::string_view name, std::string_view text);   // "16M", "1.5 GiB", "1,048,576"
double parse_count(std::string_view name, std::string_view text);    // "340M", "1.5B", "7 billion"
double parse_gbps(std::string_view name, std::string_view text);     // "100", "200 Mbit/s", "12.5 GB/s"
double parse_share(std::string_view name, std::string_view text);    // "0.65", "65%"
double parse_seconds(std::string_view name, std::string_view text);  // "1.2", "250ms", "50 us", "0"
// Refuses a bare number, for times so short that it could mean seconds, milliseconds or microseconds.
double parse_seconds_with_unit(std::string_view name, std::string_view text);

struct Price {
  double per_hour;
  std::string_view currency;  // "USD", "EUR" or "GBP", or empty if none was given
  std::string source;         // the flag or cell, for messages
};

std::string_view currency_in(std::string_view text);              // the first that it names
Price parse_price(std::string_view name, std::string_view text);  // "0.57", "$29.39/h"

}  // namespace allsum::cli
