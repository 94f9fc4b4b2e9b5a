// Subcommands describe their flags in plain structs, so that only main.cpp compiles the slow CLI11.
#pragma once

#include <chrono>
#include <exception>
#include <functional>
#include <ios>
#include <stdexcept>
#include <string>
#include <string_view>
#include <vector>

#include "common/base/text.hpp"
#include "common/base/time.hpp"
#include "common/config/values.hpp"

namespace allsum::cli {

using Clock = std::chrono::steady_clock;

struct Flag {
  std::string names;       // "-b,--minbytes"
  std::string value_name;  // empty for a switch
  std::string help;
  // Throws std::invalid_argument on a bad value. `name` is the flag as a message should name it.
  std::function<void(std::string_view name, std::string_view text)> take;
};

struct Command {
  std::string name;
  std::string summary;
  std::string footer;
  std::vector<Flag> flags;
  bool takes_program = false;  // after the flags
  // Gives the exit status. What it throws is shown as one line.
  std::function<int(const std::vector<std::string>& program)> run;
};

Command bench_command();
Command plan_command();
Command run_command();
Command status_command();

// These three make a Flag's `take`, which stores the value in `target`. That may be an optional.
template <class Target>
auto take_integer(Target& target, int least, int most) {
  return [&target, least, most](std::string_view name, std::string_view text) {
    target = static_cast<int>(config::parse_integer(name, text, least, most));
  };
}

inline auto turn_on(bool& target) {
  return [&target](std::string_view, std::string_view) { target = true; };
}

template <class Target, class Parser>
auto take_with(Target& target, Parser parse) {
  return [&target, parse](std::string_view name, std::string_view text) { target = parse(name, text); };
}

// These two throw on a failure, with its cause.
void print(std::string_view text);
void write_file(std::string_view flag, const std::string& path, std::string_view text,
                std::ios::openmode mode = std::ios::trunc);

enum class Severity { kInfo, kWarning, kError };
// One line on standard error, after "allsum: ". The severity shows only in JSON.
void say(std::string_view line, Severity severity = Severity::kWarning);
// Makes `say` write JSON from now on. Cloud Logging would show every plain line as an error.
void say_in_json();

// Refuses a flag or an input: throws std::invalid_argument unless `condition` holds.
template <class... Parts>
void require(bool condition, const Parts&... problem) {
  if (!condition) throw std::invalid_argument(cat(problem...));
}

inline constexpr int kBadUsage = 2;
// kBadUsage for a bad flag, variable or input, a shell's status for a program that cannot start, else 1.
int exit_status_of(const std::exception& error);

}  // namespace allsum::cli
