#include "client/nccl/settings.hpp"

#include <algorithm>
#include <thread>

#include "common/config/environment.hpp"

namespace allsum::nccl {

using config::kSettings;

NetSettings read_net_settings() {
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

PoolSettings read_pool_settings() {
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
