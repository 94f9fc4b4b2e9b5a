#include "client/lib/runtime/unknown_variables.hpp"

#include <unistd.h>

#include <algorithm>
#include <array>
#include <set>
#include <string_view>

#include "client/lib/runtime/log.hpp"
#include "common/base/text.hpp"
#include "common/config/per_process.hpp"

namespace allsum::client {
namespace {

constexpr std::string_view kPrefix = "ALLSUM_";
// Those of the plugin, the GPU library and the Python package too. A test compares them with
// docs/settings.md.
constexpr std::array kKnown = {"BALANCE",
                               "CHUNK",
                               "CUDA_MEMORY",
                               "CUDA_SLICE",
                               "ENCRYPT",
                               "HOST_SILENCE",
                               "JOB",
                               "LANES",
                               "LOG_LEVEL",
                               "NCCL_MIN_BYTES",
                               "NCCL_POOL_WAIT",
                               "NCCL_REDUCER_LINK",
                               "NET_BALANCE",
                               "NET_BUSY_POLL",
                               "NET_DIRECT_BYTES",
                               "NET_INLINE",
                               "NET_SOCKETS",
                               "NET_SPEED",
                               "NET_THREADS",
                               "NET_TIMEOUT",
                               "NET_ZERO_COPY_BYTES",
                               "PREFIX",
                               "SERVERS",
                               "SILENCE",
                               "SKIP_ZEROS",
                               "STRICT",
                               "THREADS",
                               "TIMEOUT",
                               "TOKEN",
                               "TOKEN_FILE",
                               "WINDOW",
                               "WIRE"};

bool is_unknown(std::string_view name) {
  if (!name.starts_with(kPrefix)) return false;
  // Kubernetes sets such names for each service, and a pool's is likely to be called allsum.
  if (name.find("_SERVICE_") != std::string_view::npos || name.find("_PORT") != std::string_view::npos)
    return false;
  return std::ranges::find(kKnown, name.substr(kPrefix.size())) == kKnown.end();
}

constinit config::PerProcess<std::set<std::string>> told;

bool is_news(std::string_view name) { return told.lock()->emplace(name).second; }

}  // namespace

void warn_of_unknown_variables() {
  for (char** entry = environ; entry != nullptr && *entry != nullptr; ++entry) {
    const std::string_view text = *entry;
    const std::string_view name = text.substr(0, text.find('='));
    if (is_unknown(name) && is_news(name))
      log(LogLevel::kWarning, printable(name) + " is not one of allsum's settings, and has no effect");
  }
}

}  // namespace allsum::client
