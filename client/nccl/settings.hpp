// The plugin's variables; docs/settings.md describes them. The readers throw std::invalid_argument.
#pragma once

#include <algorithm>
#include <chrono>
#include <cstddef>
#include <cstdint>
#include <thread>

#include "common/base/time.hpp"
#include "common/config/environment.hpp"
#include "common/config/settings.hpp"
#include "common/net/socket_tuning.hpp"

namespace allsum::nccl {

using config::kSettings;
using Clock = std::chrono::steady_clock;

constexpr size_t kMaxDataSockets = kSettings.net_sockets.most;
constexpr size_t kMaxMessageBytes = size_t{1} << 30;

// The sender's values decide how a connection works, so nodes need not agree on these.
struct NetSettings {
  size_t sockets = 0;
  size_t threads = 0;
  bool balance = false;
  net::SocketTuning socket_tuning;
  size_t direct_bytes = 0;
  bool inline_payload = false;
  int speed = 0;  // Mbit/s; 0 asks the interface
  Seconds peer_timeout{};
  Seconds accept_timeout{};
};

// What the tuner's answers depend on. Nodes compare it before they use the reducers.
struct TunerSettings {
  uint64_t least_bytes = 0;
  uint32_t reducers = 0;
  uint32_t reducer_link_percent = 0;

  bool operator==(const TunerSettings&) const = default;
};

struct PoolSettings {
  TunerSettings tuning;
  // Tells apart the private pools that `allsum run` starts on 127.0.0.1: the sum of their ports. Otherwise 0.
  uint32_t loopback_mark = 0;
  Seconds wait{};
};

inline NetSettings read_net_settings() {
  return {.sockets = kSettings.net_sockets.read(),
          .threads = kSettings.net_threads.read_or(std::clamp(std::thread::hardware_concurrency(), 1U, 8U)),
          .balance = kSettings.net_balance.read(),
          .socket_tuning = net::socket_tuning_from_environment(),
          .direct_bytes = kSettings.net_direct_bytes.read(),
          .inline_payload = kSettings.net_inline.read(),
          .speed = static_cast<int>(kSettings.net_speed.read_or(0)),
          .peer_timeout = kSettings.net_timeout.read(),
          .accept_timeout = kSettings.timeout.read()};
}

inline PoolSettings read_pool_settings() {
  const std::vector<config::Endpoint> pool = config::pool_from_environment();
  PoolSettings settings{.tuning = {.least_bytes = kSettings.nccl_min_bytes.read(),
                                   .reducers = static_cast<uint32_t>(pool.size()),
                                   .reducer_link_percent = kSettings.nccl_reducer_link.read()},
                        .wait = kSettings.nccl_pool_wait.read()};
  if (std::ranges::all_of(pool, [](const config::Endpoint& e) { return e.host == "127.0.0.1"; })) {
    for (const config::Endpoint& reducer : pool) settings.loopback_mark += reducer.port;
  }
  return settings;
}

}  // namespace allsum::nccl
