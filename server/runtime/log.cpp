#include "server/runtime/log.hpp"

#include <poll.h>
#include <spdlog/sinks/base_sink.h>
#include <unistd.h>

#include <array>
#include <atomic>
#include <mutex>
#include <utility>

#include "common/base/text.hpp"
#include "common/config/json_log.hpp"

namespace allsum::server {
namespace {

std::atomic<LogLevel> least_level = LogLevel::kInfo;
std::atomic<bool> writes_json = false;

// A collector that has stopped reading must not stop the heartbeats, so it gets one short wait, and lines are
// then dropped until it reads again.
class StderrSink final : public spdlog::sinks::base_sink<std::mutex> {
 public:
  StderrSink() { set_pattern("%Y-%m-%d %H:%M:%S.%e allsum-server %l: %v"); }

 private:
  void sink_it_(const spdlog::details::log_msg& message) override {
    constexpr int kWaitMs = 50;
    pollfd entry{STDERR_FILENO, POLLOUT, 0};
    if (poll(&entry, 1, dropped_ == 0 ? kWaitMs : 0) == 0) return void(++dropped_);
    std::string text(message.payload.data(), message.payload.size());
    if (dropped_ > 0)
      text += cat(" (", std::exchange(dropped_, 0), " earlier lines were dropped: nobody read the log)");
    const std::string line = format(message, text);
    std::ignore = write(STDERR_FILENO, line.data(), line.size());
  }
  void flush_() override {}

  std::string format(spdlog::details::log_msg message, const std::string& text) {
    constexpr std::array kSeverities = {"DEBUG", "DEBUG", "INFO", "WARNING", "ERROR", "ERROR"};
    if (writes_json) return config::json_log_line(kSeverities[message.level], text) + "\n";
    if (message.level == spdlog::level::critical) return text + "\n";
    message.payload = text;
    spdlog::memory_buf_t line;
    formatter_->format(message, line);
    return {line.data(), line.size()};
  }

  size_t dropped_ = 0;
};

void write_line(spdlog::level::level_enum level, const std::string& line) {
  static StderrSink sink;
  sink.log({"", level, line});
}

}  // namespace

void set_log_level(LogLevel least) { least_level = least; }
void set_log_json(bool json) { writes_json = json; }

void log(LogLevel level, const std::string& line) {
  using namespace spdlog::level;
  if (level >= least_level) write_line(std::array{debug, info, warn, err}[static_cast<size_t>(level)], line);
}

void announce(const std::string& line) { write_line(spdlog::level::info, line); }

void log_fatal(const std::string& reason) {
  write_line(spdlog::level::critical, "allsum-server: " + printable(reason));
}

}  // namespace allsum::server
