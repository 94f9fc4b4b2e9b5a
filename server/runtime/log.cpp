#include "server/runtime/log.hpp"

#include <poll.h>
#include <spdlog/logger.h>
#include <spdlog/sinks/stdout_sinks.h>
#include <unistd.h>

#include <array>
#include <atomic>
#include <cstdio>

#include "common/base/text.hpp"
#include "common/config/json_log.hpp"

namespace allsum::server {
namespace {

std::atomic<LogLevel> least_level = LogLevel::kInfo;
std::atomic<bool> writes_json = false;
std::atomic<uint64_t> dropped_lines = 0;

void write(LogLevel level, const std::string& line) {
  if (writes_json) {
    constexpr std::array kSeverities = {"DEBUG", "INFO", "WARNING", "ERROR"};
    (void)std::fputs((config::json_log_line(kSeverities[static_cast<size_t>(level)], line) + "\n").c_str(),
                     stderr);
    return;
  }
  static spdlog::logger logger = [] {
    spdlog::logger made("allsum-server", std::make_shared<spdlog::sinks::stderr_sink_mt>());
    made.set_pattern("%Y-%m-%d %H:%M:%S.%e %n %l: %v");
    made.set_level(spdlog::level::debug);
    return made;
  }();
  constexpr std::array kLevels = {spdlog::level::debug, spdlog::level::info, spdlog::level::warn,
                                  spdlog::level::err};
  logger.log(kLevels[static_cast<size_t>(level)], spdlog::string_view_t(line));
}

// A collector that has stopped reading must not stop the heartbeats, so it gets one short wait and no more.
void write_or_drop(LogLevel level, const std::string& line) {
  constexpr int kPatienceMs = 50;
  pollfd entry{STDERR_FILENO, POLLOUT, 0};
  if (poll(&entry, 1, dropped_lines == 0 ? kPatienceMs : 0) == 0) {
    ++dropped_lines;
  } else if (const uint64_t dropped = dropped_lines.exchange(0); dropped > 0) {
    // In one write, since there may be room for only one.
    write(level, cat(line, " (", dropped, " earlier lines were dropped: nobody read the log)"));
  } else {
    write(level, line);
  }
}

}  // namespace

void set_log_level(LogLevel least) { least_level = least; }

void set_log_json(bool json) { writes_json = json; }

void log_fatal(const std::string& reason) {
  const std::string line = "allsum-server: " + printable(reason);
  (void)std::fputs(((writes_json ? config::json_log_line("ERROR", line) : line) + "\n").c_str(), stderr);
}

void log(LogLevel level, const std::string& line) {
  if (level >= least_level) write_or_drop(level, line);
}

void announce(const std::string& line) { write(LogLevel::kInfo, line); }

}  // namespace allsum::server
