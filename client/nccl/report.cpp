#include "client/nccl/report.hpp"

#include <atomic>
#include <set>

#include "common/base/text.hpp"
#include "common/config/per_process.hpp"
#include "common/net/socket.hpp"

namespace allsum::nccl {
namespace {

std::atomic<abi::Logger> current_logger{nullptr};
constinit config::PerProcess<std::set<std::string>> noticed;

void log(int level, unsigned long flags, const char* line) {
  if (const abi::Logger logger = current_logger.load())
    logger(level, flags, "allsum", 0, "NET/allsum: %s", line);
}

abi::Result warn(abi::Result result, const char* line) {
  log(abi::kLogWarning, abi::kLogEverything, line);
  return result;
}

}  // namespace

void set_logger(abi::Logger logger) { current_logger = logger; }

void log_info(const std::string& line) { log(abi::kLogInfo, abi::kLogInit | abi::kLogNet, line.c_str()); }

void log_warning_once(const std::string& line) {
  if (noticed.lock()->insert(line).second) log(abi::kLogWarning, abi::kLogEverything, line.c_str());
}

void log_refusal_once(const char* what, int error, const char* instead) {
  if (!noticed.lock()->insert(what).second) return;
  log_info(cat("the kernel refused ", what, " (", net::error_text(error), "); ", instead));
}

abi::Result report_exception() noexcept {
  try {
    throw;
  } catch (const NcclError& failure) {
    return warn(failure.result(), failure.what());
  } catch (const std::invalid_argument& error) {
    return warn(abi::Result::kInvalidArgument, error.what());
  } catch (const std::exception& error) {
    return warn(abi::Result::kSystemError, error.what());
  } catch (...) {
    return warn(abi::Result::kInternalError, "an unknown exception");
  }
}

}  // namespace allsum::nccl
