#include "server/runtime/log.hpp"

#include <fmt/chrono.h>
#include <poll.h>
#include <unistd.h>

#include <array>
#include <atomic>
#include <cstdio>
#include <ctime>

#include "common/base/text.hpp"
#include "common/config/json_log.hpp"

namespace allsum::server {
namespace {

std::atomic<LogLevel> least_level = LogLevel::kInfo;
std::atomic<bool> writes_json = false;
std::atomic<uint64_t> dropped_lines = 0;

// In one write, so that the lines of two threads do not mix.
void write_line(const std::string& line) { (void)std::fputs((line + "\n").c_str(), stderr); }

std::string format_line(LogLevel level, const std::string& message) {
  constexpr std::array kSeverities = {"DEBUG", "INFO", "WARNING", "ERROR"};
  if (writes_json) return config::json_log_line(kSeverities[static_cast<size_t>(level)], message);
  timespec now{};
  std::tm local{};
  clock_gettime(CLOCK_REALTIME, &now);
  localtime_r(&now.tv_sec, &local);
  return fmt::format("{:%Y-%m-%d %H:%M:%S}.{:03} allsum-server {}: {}", local, now.tv_nsec / 1'000'000,
                     kLogLevelNames[static_cast<size_t>(level)], message);
}

}  // namespace

void set_log_level(LogLevel least) { least_level = least; }

void set_log_json(bool json) { writes_json = json; }

void log_fatal(const std::string& reason) {
  const std::string line = "allsum-server: " + printable(reason);
  write_line(writes_json ? format_line(LogLevel::kError, line) : line);
}

// A collector that has stopped reading must not delay heartbeats, so only the first dropped line waits for
// it.
void log(LogLevel level, std::string line) {
  if (level < least_level) return;
  constexpr int kWaitMs = 50;
  if (pollfd entry{STDERR_FILENO, POLLOUT, 0}; poll(&entry, 1, dropped_lines == 0 ? kWaitMs : 0) == 0) {
    ++dropped_lines;
    return;
  }
  // On the same line, since the pipe may have room for only one.
  if (const uint64_t dropped = dropped_lines.exchange(0))
    line += cat(" (", dropped, " earlier lines were dropped: nobody read the log)");
  write_line(format_line(level, line));
}

}  // namespace allsum::server
