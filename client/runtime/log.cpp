#include "client/runtime/log.hpp"

#include <poll.h>
#include <unistd.h>

#include <mutex>

namespace allsum::client {
namespace {

std::mutex sink_mutex;
allsum_log_callback sink = nullptr;
void* sink_user = nullptr;

// Not through stdio, whose lock the host may hold, and not into a full pipe: either would stop the
// heartbeats.
void print(const std::string& line) {
  pollfd entry{STDERR_FILENO, POLLOUT, 0};
  if (poll(&entry, 1, 0) != 1 || entry.revents != POLLOUT) return;
  const std::string text = "allsum: " + line + "\n";
  [[maybe_unused]] const ssize_t written = write(STDERR_FILENO, text.data(), text.size());
}

}  // namespace

void set_log_callback(allsum_log_callback callback, void* user) {
  const std::lock_guard lock(sink_mutex);
  sink = callback;
  sink_user = user;
}

void log(Level level, const std::string& line, bool print_info) {
  const std::lock_guard lock(sink_mutex);
  if (sink != nullptr) {
    sink(level == Level::kWarning ? ALLSUM_LOG_WARNING : ALLSUM_LOG_INFO, line.c_str(), sink_user);
  } else if (level == Level::kWarning) {
    print("warning: " + line);
  } else if (print_info) {
    print(line);
  }
}

}  // namespace allsum::client
