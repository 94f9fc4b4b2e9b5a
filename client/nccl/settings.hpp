// The plugin's variables; docs/settings.md describes them. The readers throw std::invalid_argument.
#pragma once

#include <algorithm>
#include <chrono>
#include <cstddef>
#include <cstdint>

#include "common/base/time.hpp"
#include "common/config/environment.hpp"
#include "common/config/launcher.hpp"
#include "common/config/machine.hpp"
#include "common/config/settings.hpp"
#include "common/net/address.hpp"
#include "common/net/socket_tuning.hpp"

namespace allsum::nccl {

using config::kSettings;
using Clock = std::chrono::steady_clock;

constexpr size_t kMaxDataSockets = kSettings.net_sockets.most;
constexpr size_t kMaxMessageBytes = size_t{1} << 30;
// NCCL waits for a late rank without limit, and so does the plugin unless the user sets one.
constexpr Duration kNoLimit = std::chrono::days(365);

// The sender's values decide how a connection works, so nodes need not agree on these.
struct NetSettings {
  size_t sockets = 0;
  size_t threads = 0;  // with 0, NCCL's own thread serves the data sockets
  net::SocketTuning socket_tuning;
  size_t direct_bytes = 0;
  int speed = 0;           // Mbit/s; 0 asks the interface
  Seconds peer_timeout{};  // for a host that is silent
  Seconds late_timeout{};  // for a process that is late, on a living host
};

inline NetSettings read_net_settings() {
  // A helper thread gains only on a core of its own, and NCCL's proxy and the program each keep one busy.
  const size_t spare_cores = std::max<size_t>(config::share_of_cpus(config::ranks_on_this_host()), 2) - 2;
  const size_t threads = kSettings.net_threads.read_or(std::min<size_t>(spare_cores, 8));
  return {.sockets = kSettings.net_sockets.read(),
          .threads = threads,
          .socket_tuning = net::socket_tuning_from_environment(),
          // Helper threads copy in parallel, which NCCL's one thread cannot.
          .direct_bytes = kSettings.net_direct_bytes.read_or(threads == 0 ? kMaxMessageBytes : 128 << 10),
          .speed = static_cast<int>(kSettings.net_speed.read_or(0)),
          .peer_timeout = kSettings.net_timeout.read(),
          .late_timeout = kSettings.timeout.read_or(kNoLimit)};
}

}  // namespace allsum::nccl
