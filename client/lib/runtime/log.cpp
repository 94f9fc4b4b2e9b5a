#include "client/lib/runtime/log.hpp"

#include <poll.h>
#include <unistd.h>

#include <atomic>
#include <new>

#include "common/base/text.hpp"
#include "common/config/per_process.hpp"

namespace allsum::client {
namespace {

struct Sink {
  allsum_log_callback callback;
  void* user;
};

// One pointer, so that a forked child never inherits a callback with another's argument.
constinit std::atomic<const Sink*> current_sink = nullptr;
constinit config::PerProcessMutex sink_mutex;

// It avoids stdio, whose lock the host may hold, and drops the line if the pipe is full. Blocking here would
// stop the heartbeats.
void print(const std::string& line) {
  pollfd entry{STDERR_FILENO, POLLOUT, 0};
  if (poll(&entry, 1, 0) != 1 || entry.revents != POLLOUT) return;
  const std::string text = "allsum: " + line + "\n";
  [[maybe_unused]] const ssize_t written = write(STDERR_FILENO, text.data(), text.size());
}

}  // namespace

void set_log_callback(allsum_log_callback callback, void* user) {
  const auto lock = sink_mutex.lock();
  delete current_sink.exchange(callback != nullptr ? new (std::nothrow) Sink{callback, user} : nullptr);
}

void log(LogLevel level, const std::string& line, bool print_info) {
  const auto lock = sink_mutex.lock();
  if (const Sink* sink = current_sink) {
    sink->callback(level == LogLevel::kWarning ? ALLSUM_LOG_WARNING : ALLSUM_LOG_INFO, line.c_str(),
                   sink->user);
  } else if (level == LogLevel::kWarning) {
    print("warning: " + line);
  } else if (print_info) {
    print(line);
  }
}

void log(const CoreSettings& settings, LogLevel level, const std::string& line, bool print_info) {
  log(level, cat("rank ", settings.labels.of(settings.rank), ": ", line), print_info);
}

}  // namespace allsum::client
