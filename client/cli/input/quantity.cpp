#include "client/cli/input/quantity.hpp"

#include <algorithm>
#include <cmath>
#include <utility>

#include "client/cli/input/names.hpp"
#include "common/base/text.hpp"
#include "common/config/values.hpp"

namespace allsum::cli {
namespace {

using config::Dimension;
using Text = std::string_view;

constexpr std::pair<Text, Text> kCurrencies[] = {{"us$", "USD"}, {"usd", "USD"}, {"$", "USD"}, {"eur", "EUR"},
                                                 {"€", "EUR"},   {"gbp", "GBP"}, {"£", "GBP"}};

void replace_all(std::string& text, Text from, Text to) {
  for (size_t at = 0; (at = text.find(from, at)) != Text::npos; at += to.size()) {
    text.replace(at, from.size(), to);
  }
}

// The first number in `text`, with all its marks: 1,234.5 in "$1,234.5/h".
Text number_in(Text text) {
  text.remove_prefix(std::min(text.find_first_of("0123456789.,"), text.size()));
  text = text.substr(0, text.find_first_not_of("0123456789.,_' "));
  return text.substr(0, text.find_last_of(kDigits) + 1);
}

// `number` as a C literal, if it is well formed where `mark` is the decimal mark.
std::optional<std::string> read_with(char mark, Text number) {
  const Text whole = number.substr(0, number.find(mark)), fraction = number.substr(whole.size());
  if (fraction.find_first_not_of(kDigits, 1) != Text::npos) return std::nullopt;
  std::string literal(whole);
  if (const size_t first = whole.find_first_not_of(kDigits); first != Text::npos) {
    if (first == 0 || first > 3 || whole[0] == '0') return std::nullopt;
    for (const Text group : split_at(whole[first], whole.substr(first + 1))) {
      if (group.size() != 3 || group.find_first_not_of(kDigits) != Text::npos) return std::nullopt;
    }
    std::erase(literal, whole[first]);
  }
  return fraction.empty() ? literal : cat(literal, ".", fraction.substr(1));
}

std::string with_plain_spaces(Text typed) {
  std::string text(typed);
  for (const Text space : {"\u00a0", "\u202f", "\u2009"}) replace_all(text, space, " ");
  return text;
}

double parse_within(Dimension dimension, double least, double most, Text name, Text text, Text expected) {
  const double value = config::read_quantity(with_plain_number(name, text), dimension);
  if (value >= least && value <= most) return value;
  config::reject(name, text, expected);
}

}  // namespace

bool needs_decimal_mark(char mark, Text typed) {
  const std::string text = with_plain_spaces(typed);
  const Text number = number_in(text);
  return number.find(mark) != Text::npos && read_with(mark, number) &&
         !read_with(mark == '.' ? ',' : '.', number);
}

std::string with_plain_number(Text name, Text typed, Marks marks) {
  std::string text = with_plain_spaces(typed);
  const Text number = number_in(text);
  const auto by_point = read_with('.', number), by_comma = read_with(',', number);
  if (by_point && by_comma && by_point != by_comma) {
    const bool has_comma = number.find(',') != Text::npos;
    if (marks == Marks::kUnknown || (marks == Marks::kTyped && has_comma)) {
      const std::string &whole = has_comma ? *by_point : *by_comma,
                        &fractional = has_comma ? *by_comma : *by_point;
      config::reject(name, typed, cat(whole, " or ", fractional, "0, since it could mean either"));
    }
  }
  const auto& literal = !by_point || (by_comma && marks == Marks::kDecimalComma) ? by_comma : by_point;
  // A malformed number stays, and the caller's parser rejects it.
  return literal ? text.replace(number.data() - text.data(), number.size(), *literal) : text;
}

uint64_t parse_size(Text name, Text text) {
  const uint64_t bytes = config::parse_bytes(name, with_plain_number(name, text));
  if (bytes > uint64_t{1} << 44) config::reject(name, text, "at most 16T");
  return bytes;
}

double parse_count(Text name, Text text) {
  return std::round(
      parse_within(Dimension::kCount, 1, 1e14, name, text, "a count such as 340M, 1.5B or 25557032"));
}

double parse_gbps(Text name, Text text) {
  if (config::trim(text).ends_with('B')) config::reject(name, text, "Gbit/s for bits or GB/s for bytes");
  return parse_within(Dimension::kGbps, 1e-6, 1e5, name, text,
                      "a rate such as 100 (Gbit/s), 200 Mbit/s or 12.5 GB/s");
}

double parse_share(Text name, Text text) {
  return parse_within(Dimension::kShare, 0, 1, name, text, "from 0 to 1, or from 0% to 100%");
}

double parse_seconds(Text name, Text text) {
  return parse_within(Dimension::kSeconds, 0, 1e7, name, text, "a time such as 1.5s, 250ms or 50us");
}

double parse_seconds_with_unit(Text name, Text text) {
  const double seconds = parse_seconds(name, text);
  if (seconds > 0 && ends_in_digit(config::trim(text)))
    config::reject(name, text, "a unit with it: us, ms or s");
  return seconds;
}

Text currency_in(Text text) {
  const std::string lower = config::lower_case(text);
  const auto* first =
      std::ranges::min_element(kCurrencies, {}, [&](auto each) { return lower.find(each.first); });
  return lower.find(first->first) == Text::npos ? "" : first->second;
}

Price parse_price(Text name, Text text) {
  std::string bare = config::lower_case(text);
  for (const auto& [spelling, code] : kCurrencies) replace_all(bare, spelling, "");
  const double amount = config::read_quantity(with_plain_number(name, bare), Dimension::kPerHour);
  if (amount <= 1e9) return {amount, currency_in(text), std::string(name)};
  config::reject(name, text, "a price for one hour, such as 0.57");
}

}  // namespace allsum::cli
