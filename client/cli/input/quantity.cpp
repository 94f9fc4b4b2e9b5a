#include "client/cli/input/quantity.hpp"

#include <algorithm>
#include <array>
#include <charconv>
#include <cmath>
#include <cstdio>
#include <initializer_list>
#include <vector>

#include "common/base/text.hpp"
#include "common/config/values.hpp"

namespace allsum::cli {
namespace {

using Text = std::string_view;

constexpr Text kDigits = "0123456789";

void replace_all(std::string& text, Text from, Text to) {
  for (size_t at = 0; (at = text.find(from, at)) != Text::npos; at += to.size()) {
    text.replace(at, from.size(), to);
  }
}

// "$1,234.5/h" is "$", the groups 1, 234 and 5 with the marks ",.", and "/h".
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

  // Whether the first `count` marks can stand between thousands.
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

struct Quantity {
  double number = NAN;
  std::string unit;  // without spaces
};

Quantity split(Text name, Text typed) {
  const std::string text = with_plain_number(name, typed);
  Quantity quantity;
  const char* end = text.data() + text.size();
  quantity.unit.assign(std::from_chars(text.data(), end, quantity.number).ptr, end);
  std::erase(quantity.unit, ' ');
  return quantity;
}

struct Unit {
  Text names;  // between spaces
  double scale;
};

// NaN, which is in no range, if the unit is not among `units`.
double scaled(const Quantity& quantity, std::initializer_list<Unit> units) {
  if (quantity.unit.empty()) return quantity.number;
  const std::string word = cat(" ", config::lower_case(quantity.unit), " ");
  for (const Unit& unit : units) {
    if (cat(" ", unit.names, " ").find(word) != Text::npos) return quantity.number * unit.scale;
  }
  return NAN;
}

double within(double value, double least, double most, Text name, Text text, Text expected) {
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
  if (!fraction && !numeral.can_be_whole()) return std::string(text);  // for the caller to reject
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
  std::string plain = config::lower_case(with_plain_number(name, text));
  for (const Text word : {"bytes", "byte"}) replace_all(plain, word, "b");
  const uint64_t bytes = config::parse_bytes(name, plain);
  if (bytes > uint64_t{1} << 44) config::reject(name, text, "at most 16T");
  return bytes;
}

double parse_count(Text name, Text text) {
  const double count =
      scaled(split(name, text),
             {{"k thousand", 1e3}, {"m million", 1e6}, {"b bn g billion", 1e9}, {"t trillion", 1e12}});
  return std::round(within(count, 1, 1e14, name, text, "a count such as 340M, 1.5B or 25557032"));
}

double parse_gbps(Text name, Text text) {
  Quantity rate = split(name, text);
  // Only the capital tells gigabytes from gigabits.
  if (rate.unit.ends_with("B/s") || rate.unit.ends_with("Bps")) rate.number *= 8;
  const double gbps = scaled(rate, {{"k kb kbit kbps kb/s kbit/s kbits/s kbits/sec", 1e-6},
                                    {"m mb mbit mbps mb/s mbit/s mbits/s mbits/sec", 1e-3},
                                    {"g gb gbit gbps gb/s gbit/s gbits/s gbits/sec gbe gige", 1},
                                    {"t tb tbit tbps tb/s tbit/s tbits/s tbits/sec", 1e3},
                                    {"mib/s", 0x1p20 / 1e9},
                                    {"gib/s", 0x1p30 / 1e9}});
  if (rate.unit.ends_with('B')) config::reject(name, text, "Gbit/s for bits or GB/s for bytes");
  return within(gbps, 1e-6, 1e5, name, text, "a rate such as 100 (Gbit/s), 200 Mbit/s or 12.5 GB/s");
}

double parse_price(Text name, Text text) {
  std::string bare = config::lower_case(text);
  for (const Text currency : {"us$", "usd", "eur", "gbp", "$", "€", "£"}) replace_all(bare, currency, "");
  const double price = scaled(split(name, bare), {{"/h /hr /hour perhour anhour", 1}});
  return within(price, 0, 1e9, name, text, "a price for one hour, such as 0.57");
}

double parse_share(Text name, Text text) {
  return within(scaled(split(name, text), {{"%", 0.01}}), 0, 1, name, text,
                "from 0 to 1, or from 0% to 100%");
}

double parse_seconds(Text name, Text text) {
  const double seconds = scaled(split(name, text), {{"ns", 1e-9},
                                                    {"us µs μs usec", 1e-6},
                                                    {"ms msec", 1e-3},
                                                    {"s sec secs second seconds", 1},
                                                    {"m min", 60},
                                                    {"h", 3600}});
  return within(seconds, 0, 1e7, name, text, "a time such as 1.5s, 250ms or 50us");
}

double parse_seconds_with_unit(Text name, Text text) {
  const double seconds = parse_seconds(name, text);
  if (seconds > 0 && split(name, text).unit.empty())
    config::reject(name, text, "a unit with it: us, ms or s");
  return seconds;
}

std::string show_number(double value) {
  const int decimals =
      value == 0 ? 0 : std::max(0, 2 - static_cast<int>(std::floor(std::log10(std::abs(value)))));
  std::array<char, 40> buffer{};
  (void)std::snprintf(buffer.data(), buffer.size(), "%.*f", decimals, value);
  std::string text = buffer.data();
  if (decimals > 0) text.erase(text.find_last_not_of('0') + 1);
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

std::string show_count(int count, Text noun) { return cat(count, " ", noun, count == 1 ? "" : "s"); }

}  // namespace allsum::cli
