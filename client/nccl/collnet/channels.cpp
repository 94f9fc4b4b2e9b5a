#include "client/nccl/collnet/channels.hpp"

#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <cstdlib>
#include <vector>

#include "client/nccl/report.hpp"
#include "common/base/text.hpp"
#include "common/config/environment.hpp"
#include "common/config/launcher.hpp"
#include "common/config/own_reducer.hpp"
#include "common/config/per_process.hpp"
#include "common/config/settings.hpp"

namespace allsum::nccl {
namespace {

constinit std::atomic<bool> depends_on_channels = false;
constinit config::PerProcessMutex channels_mutex;

size_t number_in(const char* name) {
  return std::strtoul(config::variable(name).value_or("").c_str(), nullptr, 0);
}

bool has_user_chosen() {
  const auto is_low = [](const char* name) {
    return config::variable(name) && number_in(name) < kRaisedChannels;
  };
  return config::variable("NCCL_ALGO") || config::variable("NCCL_MIN_NCHANNELS") ||
         config::variable("NCCL_MIN_NRINGS") || is_low("NCCL_MAX_NCHANNELS") || is_low("NCCL_MAX_NRINGS") ||
         is_low("NCCL_MAX_CTAS");
}

// setenv may free the list while one of the program's threads reads it, so this leaves the old list in place.
void add_variable(const std::string& entry) {
  struct Environment {
    std::string entry;
    std::vector<char*> list;
  };
  static auto* const lasting = new Environment{entry};
  lasting->list = {lasting->entry.data()};
  for (char** old = environ; *old != nullptr; ++old) lasting->list.push_back(*old);
  lasting->list.push_back(nullptr);
  std::atomic_ref(environ).store(lasting->list.data());
}

}  // namespace

void add_channels() {
  const auto lock = channels_mutex.lock();
  const std::optional<std::string> servers = config::kSettings.servers.text();
  if (depends_on_channels.exchange(true) || !servers || config::is_private_pool(*servers) ||
      has_user_chosen())
    return;
  const std::string entry = cat("NCCL_MIN_NCHANNELS=", kRaisedChannels);
  add_variable(entry);
  log_info(cat("set ", entry, ", so that enough is in flight through the reducers"));
}

uint8_t least_channels() {
  const size_t least =
      std::max({number_in("NCCL_MIN_NCHANNELS"), number_in("NCCL_MIN_NRINGS"), number_in("NCCL_MIN_CTAS")});
  return static_cast<uint8_t>(std::min<size_t>(least, UINT8_MAX));
}

size_t bytes_in_flight() {
  const size_t channels = depends_on_channels
                              ? std::clamp<size_t>(least_channels(), kPlainChannels, kRaisedChannels)
                              : kRaisedChannels;
  // A long chain of GPUs gets chunks of half the size.
  return channels * (config::ranks_on_this_host() >= 4 ? 512 << 10 : 1 << 20);
}

}  // namespace allsum::nccl
