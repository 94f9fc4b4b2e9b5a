// How the plugin tells NCCL what happened: log lines, and errors that become result codes.
#pragma once

#include <stdexcept>
#include <string>

#include "client/nccl/abi.hpp"

namespace allsum::nccl {

class NcclError : public std::runtime_error {
 public:
  NcclError(abi::Result result, const std::string& reason) : std::runtime_error(reason), result_(result) {}
  abi::Result result() const { return result_; }

 private:
  abi::Result result_;
};

void set_logger(abi::Logger logger);
void log_info(const std::string& line);
// Leaves out a line that this process has logged before.
void log_warning_once(const std::string& line);

// Logs, once in a process for each `what`, that the kernel refused it with `error` and `instead` happens.
void log_refusal_once(const char* what, int error, const char* instead);

// Call it in a catch block. Logs the exception as a warning and gives its code.
abi::Result report_exception() noexcept;

// Every entry point runs in this, so that no exception reaches NCCL.
template <class Body>
abi::Result guarded(const Body& body) noexcept {
  try {
    body();
    return abi::Result::kSuccess;
  } catch (...) {
    return report_exception();
  }
}

}  // namespace allsum::nccl
