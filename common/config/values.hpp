// Values as people type them. Each parser takes the setting's name and, on a bad value, throws
// std::invalid_argument with one line that names it.
#pragma once

#include <chrono>
#include <cstdint>
#include <string>
#include <string_view>

namespace allsum::config {

std::string_view trim(std::string_view text);
std::string lower_case(std::string_view text);
bool has_word(std::string_view words, std::string_view word);  // `words` are separated by spaces

[[noreturn]] void reject(std::string_view name, std::string_view text, std::string_view expected);

int64_t parse_integer(std::string_view name, std::string_view text, int64_t least, int64_t most);

// Each is named after the unit that a bare number has.
enum class Dimension { kBytes, kSeconds, kGbps, kCount, kShare, kPerHour };

// A number with an optional unit, converted to the dimension's own. Anything else, a negative number
// included, gives NaN, which fails every range check.
double read_quantity(std::string_view text, Dimension dimension);

// "4096", "64K", "1.5 GiB", "512mb". Every suffix is a power of 1024, as in nccl-tests.
uint64_t parse_bytes(std::string_view name, std::string_view text);

// Above zero. Seconds unless a unit is given: "600", "0.5", "250ms", "30s", "10m", "2h".
std::chrono::duration<double> parse_duration(std::string_view name, std::string_view text);

// 1, true, yes or on; 0, false, no or off.
bool parse_switch(std::string_view name, std::string_view text);

}  // namespace allsum::config
