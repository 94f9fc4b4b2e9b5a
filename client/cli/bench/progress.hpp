#pragma once

#include <sys/stat.h>
#include <unistd.h>

#include <cstdio>
#include <string>

#include "client/cli/command.hpp"
#include "common/config/environment.hpp"

namespace allsum::cli {

// One line on a terminal that is rewritten as a run goes on. In a pipe or a log there is none.
class ProgressLine {
 public:
  explicit ProgressLine(bool wanted) {
    struct stat out{};
    const bool piped = fstat(STDOUT_FILENO, &out) == 0 && (S_ISFIFO(out.st_mode) || S_ISSOCK(out.st_mode));
    enabled_ = wanted && !piped && isatty(STDERR_FILENO) == 1 && config::variable("TERM") != "dumb";
  }
  ProgressLine(const ProgressLine&) = delete;
  ProgressLine& operator=(const ProgressLine&) = delete;
  ~ProgressLine() { clear(); }

  bool is_due() const { return enabled_ && Clock::now() >= next_; }

  void show(const std::string& line) {
    if (!enabled_) return;
    std::fputs(("\r" + line + "\033[K").c_str(), stderr);
    shown_ = true;
    next_ = Clock::now() + std::chrono::milliseconds(200);
  }

  // Call this before printing anything else.
  void clear() {
    if (shown_) std::fputs("\r\033[K", stderr);
    shown_ = false;
  }

 private:
  bool enabled_ = false;
  bool shown_ = false;
  Clock::time_point next_;
};

}  // namespace allsum::cli
