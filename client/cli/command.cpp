#include "client/cli/command.hpp"

#include <allsum/allsum.hpp>
#include <array>
#include <cstdio>
#include <fstream>

#include "client/cli/launch/children.hpp"
#include "common/config/json_log.hpp"
#include "common/net/socket.hpp"

namespace allsum::cli {
namespace {

bool says_json = false;

}  // namespace

void print(std::string_view text) {
  if (std::fwrite(text.data(), 1, text.size(), stdout) == text.size() && std::fflush(stdout) == 0) return;
  throw std::runtime_error("standard output: " + net::error_text(errno));
}

void write_file(std::string_view flag, const std::string& path, std::string_view text,
                std::ios::openmode mode) {
  std::ofstream file(path, mode);
  if (file << text << std::flush) return;
  throw std::runtime_error(cat(flag, ": cannot write ", quote(path), ": ", net::error_text(errno)));
}

void say(std::string_view line, Severity severity) {
  constexpr std::array kNames = {"INFO", "WARNING", "ERROR"};
  std::string text = "allsum: " + printable(line);
  if (says_json) text = config::json_log_line(kNames[static_cast<size_t>(severity)], text);
  std::fputs((text + "\n").c_str(), stderr);
}

void say_in_json() { says_json = true; }

int exit_status_of(const std::exception& error) {
  if (const auto* cannot = dynamic_cast<const CannotExecute*>(&error)) return cannot->status;
  if (const auto* call = dynamic_cast<const Error*>(&error))
    return call->status() == ALLSUM_INVALID_ARGUMENT ? kBadUsage : 1;
  return dynamic_cast<const std::invalid_argument*>(&error) != nullptr ? kBadUsage : 1;
}

}  // namespace allsum::cli
