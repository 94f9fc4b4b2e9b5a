// Real processes for tests. Every wait here is bounded, and throws when its limit passes.
#pragma once

#include <sys/types.h>

#include <chrono>
#include <functional>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "common/base/time.hpp"
#include "common/net/fd.hpp"

namespace allsum::test {

using Environment = std::map<std::string, std::string>;

// A path in the build tree, such as "bin/allsum-server".
std::string built(const std::string& path);

// Empty if it cannot be read.
std::string read_file(const std::string& path);

void wait_until(const std::string& what, const std::function<bool()>& condition, Seconds limit = Seconds(60));

// A child, with `environment` added to ours. It is killed when this is destroyed or this thread ends.
class Process {
 public:
  explicit Process(const std::vector<std::string>& command, const Environment& environment = {});
  Process(const Process&) = delete;
  Process& operator=(const Process&) = delete;
  ~Process();

  pid_t pid() const { return pid_; }
  // With SIGSTOP it returns once every thread has stopped.
  void signal(int number) const;
  bool running();
  // The exit status, or 128 plus the signal that ended it.
  int wait();

  std::string out() const;
  std::string err() const;
  // Until `text` shows in either stream.
  void wait_for_output(const std::string& text);

 private:
  net::Fd out_;
  net::Fd err_;
  pid_t pid_ = -1;
  std::optional<int> status_;
};

// Sets variables in this process for a scope.
class ScopedEnvironment {
 public:
  explicit ScopedEnvironment(const Environment& variables);
  ScopedEnvironment(const ScopedEnvironment&) = delete;
  ScopedEnvironment& operator=(const ScopedEnvironment&) = delete;
  ~ScopedEnvironment();

 private:
  std::map<std::string, std::optional<std::string>> before_;
};

// For tests that count bytes exactly. On a busy machine rank 0 would shrink the chunks, and what was in
// flight would be sent twice.
inline ScopedEnvironment fixed_chunks() { return ScopedEnvironment(Environment{{"ALLSUM_CHUNK", "32K"}}); }

}  // namespace allsum::test
