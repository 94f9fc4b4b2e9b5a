#include "client/cli/input/quantity.hpp"

#include <algorithm>
#include <cmath>
#include <utility>
#include <vector>

#include "common/base/text.hpp"
#include "common/config/values.hpp"

namespace allsum::cli {
namespace {

using config::Dimension;
using Text = std::string_view;

constexpr Text kDigits = "0123456789";
constexpr std::pair<Text, Text> kCurrencies[] = {{"us$", "USD"}, {"usd", "USD"}, {"$", "USD"}, {"eur", "EUR"},
                                                 {"€", "EUR"},   {"gbp", "GBP"}, {"£", "GBP"}};

void replace_all(std::string& text, Text from, Text to) {
  for (size_t at = 0; (at = text.find(from, at)) != Text::npos; at += to.size()) {
    text.replace(at, from.size(), to);
  }
}

// A number split at its marks: "$1,234.5/h" is "$", the groups 1, 234 and 5, the marks ",." and "/h".
struct Numeral {
  std::string before;
  std::vector<std::string> groups;
  std::string marks;
  std::string after;

  explicit Numeral(Text typed) {
    std::string text(typed);
    for (const Text space : {"\u00a0", "\u202f", "\u2009"}) replace_all(text, space, " ");
    Text rest = config::trim(text);
    before = rest.substr(0, rest.find_first_of("0123456789.,"));
    rest.remove_prefix(before.size());
    while (true) {
      groups.emplace_back(rest.substr(0, rest.find_first_not_of(kDigits)));
      rest.remove_prefix(groups.back().size());
      if (rest.size() < 2 || Text(".,_' ").find(rest[0]) == Text::npos ||
          kDigits.find(rest[1]) == Text::npos) {
        break;
      }
      marks += rest[0];
      rest.remove_prefix(1);
    }
    after = rest;
  }

  // Whether the first `count` marks could be thousands separators.
  bool groups_thousands(size_t count) const {
    if (count > 0 && (groups[0].empty() || groups[0].size() > 3 || groups[0][0] == '0')) return false;
    for (size_t i = 0; i < count; ++i) {
      if (marks[i] != marks[0] || groups[i + 1].size() != 3) return false;
    }
    return true;
  }

  bool can_be_whole() const { return groups_thousands(marks.size()); }
  bool can_have_fraction() const {
    return !marks.empty() && (marks.back() == '.' || marks.back() == ',') &&
           std::ranges::count(marks, marks.back()) == 1 && groups_thousands(marks.size() - 1);
  }
};

double parse_within(Dimension dimension, double least, double most, Text name, Text text, Text expected) {
  const double value = config::read_quantity(with_plain_number(name, text), dimension);
  if (value >= least && value <= most) return value;
  config::reject(name, text, expected);
}

}  // namespace

std::optional<char> decimal_mark_of(Text text) {
  const Numeral numeral(text);
  if (numeral.can_have_fraction() && !numeral.can_be_whole()) return numeral.marks.back();
  return std::nullopt;
}

std::string with_plain_number(Text name, Text text, Marks marks) {
  const Numeral numeral(text);
  bool fraction = numeral.can_have_fraction();
  if (!fraction && !numeral.can_be_whole())
    return std::string(text);  // malformed: the caller's parser rejects it
  if (fraction && numeral.can_be_whole()) {
    const bool comma = numeral.marks == ",";
    if (marks == Marks::kUnknown || (marks == Marks::kTyped && comma)) {
      const std::string &head = numeral.groups[0], &tail = numeral.groups[1];
      config::reject(name, text, cat(head, tail, " or ", head, ".", tail, "0, since it could mean either"));
    }
    fraction = comma == (marks == Marks::kDecimalComma);
  }
  std::string plain = numeral.before;
  for (const std::string& group : numeral.groups) {
    plain += cat(fraction && &group == &numeral.groups.back() ? "." : "", group);
  }
  return plain + numeral.after;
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
