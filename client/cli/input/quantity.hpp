// Figures as people type them, and as we show them. Each parser throws std::invalid_argument with one line
// that starts with `name`.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

namespace allsum::cli {

// What to make of 1.600 and 1,600. All other numbers show by themselves which mark is the decimal one.
enum class Marks {
  kTyped,         // 1.6, and an error
  kDecimalPoint,  // 1.6 and 1600
  kDecimalComma,  // 1600 and 1.6
  kUnknown        // two errors
};

// The decimal mark of the number that starts `text`, if it has one beyond doubt.
std::optional<char> decimal_mark_of(std::string_view text);
// `text` with its number in the form of a C literal: "1.234,5 Mbit/s" gives "1234.5 Mbit/s".
std::string with_plain_number(std::string_view name, std::string_view text, Marks marks = Marks::kTyped);

uint64_t parse_size(std::string_view name, std::string_view text);   // "16M", "1.5 GiB", "1,048,576"
double parse_count(std::string_view name, std::string_view text);    // "340M", "1.5B", "7 billion"
double parse_gbps(std::string_view name, std::string_view text);     // "100", "200 Mbit/s", "12.5 GB/s"
double parse_price(std::string_view name, std::string_view text);    // "0.57", "$29.39/h"
double parse_share(std::string_view name, std::string_view text);    // "0.65", "65%"
double parse_seconds(std::string_view name, std::string_view text);  // "1.2", "250ms", "50 us", "0"
// The same for times so short that nobody could tell what a bare number means.
double parse_seconds_with_unit(std::string_view name, std::string_view text);

std::string show_number(double value);  // three digits, or all that are before the point
std::string show_seconds(double seconds);
std::string show_gbps(double gbps);
std::string show_percent(double share);
std::string show_count(int count, std::string_view noun);  // "1 reducer", "2 reducers"

}  // namespace allsum::cli
