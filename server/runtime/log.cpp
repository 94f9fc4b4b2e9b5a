#include "server/runtime/log.hpp"

#include <spdlog/logger.h>
#include <spdlog/sinks/stdout_sinks.h>

#include <array>
#include <atomic>

namespace allsum::server {
namespace {

std::atomic<Level> least_level = Level::kInfo;

void write(Level level, const std::string& line) {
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

}  // namespace

void set_log_level(Level least) { least_level = least; }

void log(Level level, const std::string& line) {
  if (level >= least_level) write(level, line);
}

void announce(const std::string& line) { write(Level::kInfo, line); }

}  // namespace allsum::server
