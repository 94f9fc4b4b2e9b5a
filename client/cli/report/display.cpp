#include "client/cli/report/display.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <cmath>

#include "common/base/text.hpp"

namespace allsum::cli {

std::string show_number(double value) {
  if (value == 0 || !(std::abs(value) < 100)) return fmt::format("{:.0f}", value);
  // Not {:.3g}, which would give a small cost an exponent.
  const int decimals = 2 - static_cast<int>(std::floor(std::log10(std::abs(value))));
  std::string text = fmt::format("{:.{}f}", value, std::max(decimals, 1));
  text.erase(text.find_last_not_of('0') + 1);
  if (text.ends_with('.')) text.pop_back();
  return text;
}

std::string show_seconds(double seconds) {
  if (seconds == 0 || seconds >= 1) return show_number(seconds) + " s";
  return seconds >= 1e-3 ? show_number(seconds * 1e3) + " ms" : show_number(seconds * 1e6) + " us";
}

std::string show_gbps(double gbps) {
  return gbps >= 1 ? show_number(gbps) + " Gbit/s" : show_number(gbps * 1e3) + " Mbit/s";
}

std::string show_percent(double share) { return show_number(std::round(share * 1000) / 10) + "%"; }

std::string show_count(size_t count, std::string_view noun) {
  return cat(count, " ", noun, count == 1 ? "" : "s");
}

std::string aligned(const Table& table, std::string_view prefix) {
  std::vector<size_t> widths(table.at(0).size());
  for (const auto& row : table) {
    for (size_t i = 0; i < row.size(); ++i) widths[i] = std::max(widths[i], printable(row[i]).size());
  }
  std::string text;
  for (const auto& row : table) {
    text += fmt::format("{}{:<{}}", prefix, printable(row[0]), widths[0]);
    for (size_t i = 1; i < row.size(); ++i) text += fmt::format("  {:>{}}", printable(row[i]), widths[i]);
    text += '\n';
  }
  return text;
}

}  // namespace allsum::cli
