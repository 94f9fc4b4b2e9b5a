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
#include "common/net/address.hpp"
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
  uint16_t reducers = 0;  // entries of ALLSUM_SERVERS
  // A name may stand for any number of reducers, which only the nodes' vote can count.
  uint16_t has_names = 0;
  uint32_t reducer_link_percent = 0;

  // With K reducers whose links are r times a node's, N nodes take max(1, N / (K r)) times as long as one
  // link needs for the message. A ring takes 2 (N - 1) / N, so two nodes never gain.
  bool beats_ring(uint64_t nodes, uint64_t pool_size) const {
    return nodes > 2 && nodes * nodes * 100 < 2 * (nodes - 1) * pool_size * reducer_link_percent;
  }
  // The tuner then takes the reducers wherever CollNet has connected.
  bool leaves_choice_to_vote(uint64_t nodes) const {
    return has_names != 0 && nodes > 2 && !beats_ring(nodes, reducers);
  }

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
  const auto is_name = [](const config::Endpoint& entry) { return net::resolve_numeric(entry).empty(); };
  PoolSettings settings{.tuning = {.least_bytes = kSettings.nccl_min_bytes.read(),
                                   .reducers = static_cast<uint16_t>(pool.size()),
                                   .has_names = std::ranges::any_of(pool, is_name),
                                   .reducer_link_percent = kSettings.nccl_reducer_link.read()},
                        .wait = kSettings.nccl_pool_wait.read()};
  if (std::ranges::all_of(pool, [](const config::Endpoint& e) { return e.host == "127.0.0.1"; })) {
    for (const config::Endpoint& reducer : pool) settings.loopback_mark += reducer.port;
  }
  return settings;
}

}  // namespace allsum::nccl
