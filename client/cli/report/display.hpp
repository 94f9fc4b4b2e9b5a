// Figures and tables as text for people.
#pragma once

#include <string>
#include <string_view>
#include <vector>

namespace allsum::cli {

std::string show_number(double value);  // three significant digits, or all that are before the point
std::string show_seconds(double seconds);
std::string show_gbps(double gbps);
std::string show_percent(double share);
std::string show_count(size_t count, std::string_view noun);  // "1 reducer", "2 reducers"

using Table = std::vector<std::vector<std::string>>;  // the first row holds the headings

// For a terminal: the first column is aligned left and the others right. Each line starts with `prefix`.
std::string aligned(const Table& table, std::string_view prefix);

}  // namespace allsum::cli
