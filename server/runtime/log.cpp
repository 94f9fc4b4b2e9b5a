#include "server/runtime/log.hpp"

#include <poll.h>
#include <spdlog/async.h>
#include <spdlog/details/null_mutex.h>
#include <spdlog/sinks/base_sink.h>
#include <unistd.h>

#include <array>
#include <atomic>
#include <future>
#include <utility>

#include "common/base/text.hpp"
#include "common/config/json_log.hpp"
#include "proto/limits.hpp"

namespace allsum::server {
namespace {

using spdlog::details::thread_pool;

// In LogLevel's order.
constexpr std::array kLevels = {spdlog::level::debug, spdlog::level::info, spdlog::level::warn,
                                spdlog::level::err};
constexpr size_t kQueuedLines = proto::kMaxRanks;  // all ranks of a job may join at once
constexpr std::chrono::milliseconds kCloseLimit(500);

std::atomic<bool> writes_json = false;

// spdlog's own sink would block with stdio's lock held, which exit() may need.
class StderrSink final : public spdlog::sinks::base_sink<spdlog::details::null_mutex> {
 public:
  explicit StderrSink(thread_pool& queue) : queue_(queue) {
    set_pattern("%Y-%m-%d %H:%M:%S.%e allsum-server %l: %v");
  }

 private:
  void sink_it_(const spdlog::details::log_msg& message) override {
    std::string text(message.payload.data(), message.payload.size());
    if (const size_t known = std::exchange(dropped_, queue_.overrun_counter()); known != dropped_)
      text += cat(" (", dropped_ - known, " earlier lines were dropped: nobody read the log)");
    const std::string line = format(message, text);
    pollfd entry{STDERR_FILENO, POLLOUT, 0};
    poll(&entry, 1, -1);  // the descriptor may be non-blocking
    std::ignore = write(STDERR_FILENO, line.data(), line.size());
  }
  void flush_() override {}

  std::string format(spdlog::details::log_msg message, const std::string& text) {
    constexpr std::array kSeverities = {"DEBUG", "DEBUG", "INFO", "WARNING", "ERROR", "ERROR"};
    if (writes_json) return config::json_log_line(kSeverities[message.level], text, message.time) + "\n";
    if (message.level == spdlog::level::critical) return text + "\n";
    message.payload = text;
    spdlog::memory_buf_t line;
    formatter_->format(message, line);
    return {line.data(), line.size()};
  }

  thread_pool& queue_;
  size_t dropped_ = 0;
};

struct AsyncLog {
  std::shared_ptr<thread_pool> queue = std::make_shared<thread_pool>(kQueuedLines, 1);
  std::shared_ptr<spdlog::logger> logger = std::make_shared<spdlog::async_logger>(
      "", std::make_shared<StderrSink>(*queue), queue, spdlog::async_overflow_policy::overrun_oldest);
};

// Made at the first use, so that its thread inherits the signal mask that main() has set.
AsyncLog& async_log() {
  static AsyncLog instance;
  return instance;
}

}  // namespace

void set_log_level(LogLevel least) { async_log().logger->set_level(kLevels[static_cast<size_t>(least)]); }

void set_log_json(bool json) { writes_json = json; }

void log(LogLevel level, const std::string& line) {
  async_log().logger->log(kLevels[static_cast<size_t>(level)], spdlog::string_view_t(line));
}

void announce(const std::string& line) {
  const auto unfiltered = async_log().logger->clone("");
  unfiltered->set_level(spdlog::level::info);
  unfiltered->log(spdlog::level::info, spdlog::string_view_t(line));
}

void log_fatal(const std::string& reason) {
  async_log().logger->log(spdlog::level::critical,
                          spdlog::string_view_t("allsum-server: " + printable(reason)));
}

// The queue's destructor waits for its lines without a limit, so it runs on a thread that can be left behind.
void close_log() {
  std::packaged_task<void()> destroy([queue = std::move(async_log().queue)]() mutable { queue.reset(); });
  const std::future<void> done = destroy.get_future();
  std::thread(std::move(destroy)).detach();
  done.wait_for(kCloseLimit);
}

}  // namespace allsum::server
