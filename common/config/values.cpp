#include "common/config/values.hpp"

#include <charconv>
#include <cmath>
#include <stdexcept>

#include "common/base/text.hpp"

namespace allsum::config {
namespace {

struct Unit {
  Dimension dimension;
  std::string_view spellings;  // in lower case, separated by spaces
  double scale;
};

// Every unit of every flag, variable and table cell. Sizes are powers of 1024, as in nccl-tests.
constexpr Unit kUnits[] = {
    {Dimension::kBytes, "b byte bytes", 1},
    {Dimension::kBytes, "k kb ki kib kbyte kbytes kibyte kibytes", 0x1p10},
    {Dimension::kBytes, "m mb mi mib mbyte mbytes mibyte mibytes", 0x1p20},
    {Dimension::kBytes, "g gb gi gib gbyte gbytes gibyte gibytes", 0x1p30},
    {Dimension::kBytes, "t tb ti tib tbyte tbytes tibyte tibytes", 0x1p40},
    {Dimension::kSeconds, "ns", 1e-9},
    {Dimension::kSeconds, "us µs μs usec", 1e-6},
    {Dimension::kSeconds, "ms msec", 1e-3},
    {Dimension::kSeconds, "s sec secs second seconds", 1},
    {Dimension::kSeconds, "m min", 60},
    {Dimension::kSeconds, "h", 3600},
    {Dimension::kGbps, "k kb kbit kbps kb/s kbit/s kbits/s kbits/sec", 1e-6},
    {Dimension::kGbps, "m mb mbit mbps mb/s mbit/s mbits/s mbits/sec", 1e-3},
    {Dimension::kGbps, "g gb gbit gbps gb/s gbit/s gbits/s gbits/sec gbe gige", 1},
    {Dimension::kGbps, "t tb tbit tbps tb/s tbit/s tbits/s tbits/sec", 1e3},
    {Dimension::kGbps, "mib/s", 0x1p20 / 1e9},
    {Dimension::kGbps, "gib/s", 0x1p30 / 1e9},
    {Dimension::kCount, "k thousand", 1e3},
    {Dimension::kCount, "m million", 1e6},
    {Dimension::kCount, "b bn g billion", 1e9},
    {Dimension::kCount, "t trillion", 1e12},
    {Dimension::kShare, "%", 0.01},
    {Dimension::kPerHour, "/h /hr /hour perhour anhour", 1},
};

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

bool has_word(std::string_view words, std::string_view word) {
  return cat(" ", words, " ").find(cat(" ", word, " ")) != std::string::npos;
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

double read_quantity(std::string_view text, Dimension dimension) {
  text = trim(text);
  double number = 0;
  // from_chars, unlike strtod, ignores the host process's locale.
  const auto [rest, error] = std::from_chars(text.begin(), text.end(), number);
  if (error != std::errc() || std::signbit(number)) return NAN;
  // Only the capital B tells a rate in bytes from one in bits.
  if (text.ends_with("B/s") || text.ends_with("Bps")) number *= 8;
  std::string word = lower_case(trim({rest, text.end()}));
  std::erase(word, ' ');
  double scale = word.empty() ? 1 : NAN;
  for (const Unit& unit : kUnits) {
    if (unit.dimension == dimension && has_word(unit.spellings, word)) scale = unit.scale;
  }
  const bool splits_a_byte = dimension == Dimension::kBytes && scale == 1 && number != std::floor(number);
  return splits_a_byte ? NAN : number * scale;
}

uint64_t parse_bytes(std::string_view name, std::string_view text) {
  const double bytes = read_quantity(text, Dimension::kBytes);
  if (bytes <= 0x1p53) return static_cast<uint64_t>(bytes);
  reject(name, text, "a size such as 4096, 64K, 16M or 1.5G");
}

std::chrono::duration<double> parse_duration(std::string_view name, std::string_view text) {
  const double seconds = read_quantity(text, Dimension::kSeconds);
  if (seconds > 0 && seconds <= 1e9) return std::chrono::duration<double>(seconds);
  reject(name, text, "seconds above zero, or a time such as 250ms or 10m");
}

bool parse_switch(std::string_view name, std::string_view text) {
  const std::string word = lower_case(trim(text));
  if (word == "1" || word == "true" || word == "yes" || word == "on") return true;
  if (word == "0" || word == "false" || word == "no" || word == "off") return false;
  reject(name, text, "1 or 0");
}

}  // namespace allsum::config
