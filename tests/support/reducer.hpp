// Real allsum-server processes on loopback.
#pragma once

#include <deque>
#include <optional>
#include <string>
#include <vector>

#include "common/net/fd.hpp"
#include "tests/support/process.hpp"

namespace allsum::test {

class Reducer {
 public:
  // `wrapper` is a command that executes its further arguments, such as {"prlimit", "--nofile=128"}.
  explicit Reducer(std::vector<std::string> flags = {}, Environment environment = {},
                   std::vector<std::string> wrapper = {});
  // Prints the log of a reducer in which a sanitizer found something, and aborts.
  ~Reducer();

  const std::string& address() const { return address_; }
  Process& process() { return *process_; }
  void kill();
  // After kill(), or after the process has ended: starts it again on the same port.
  void restart();

  // The value of a line of /metrics, such as "allsum_received_bytes_total".
  double metric(const std::string& name) const;
  // Until that line exists and has `value`.
  void wait_for_metric(const std::string& name, int64_t value) const;
  // The whole response to a GET on the metrics port.
  std::string get(const std::string& path) const;
  // The file `name` in /proc of each thread whose name starts with `thread`, joined.
  std::string thread_file(const std::string& thread, const std::string& name) const;

 private:
  std::vector<std::string> flags_;
  Environment environment_;
  std::vector<std::string> wrapper_;
  std::optional<Process> process_;
  net::Fd reserved_port_;
  std::string address_;
  std::string metrics_address_;
};

class Pool {
 public:
  explicit Pool(int size, const std::vector<std::string>& flags = {}, const Environment& environment = {});

  Reducer& operator[](size_t index) { return reducers_[index]; }
  // The value for ALLSUM_SERVERS.
  std::string servers() const;
  // Summed over the reducers.
  double metric(const std::string& name) const;

 private:
  std::deque<Reducer> reducers_;
};

}  // namespace allsum::test
