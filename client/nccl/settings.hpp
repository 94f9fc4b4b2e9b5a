// The plugin's variables; docs/settings.md describes them. The readers throw std::invalid_argument.
#pragma once

#include <chrono>
#include <cstddef>
#include <cstdint>

#include "common/config/settings.hpp"
#include "common/net/socket_tuning.hpp"

namespace allsum::nccl {

using Clock = std::chrono::steady_clock;
using Seconds = std::chrono::duration<double>;

constexpr size_t kMaxDataSockets = config::kSettings.net_sockets.most;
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

NetSettings read_net_settings();
PoolSettings read_pool_settings();

}  // namespace allsum::nccl
