#include "client/nccl/settings.hpp"

#include <algorithm>
#include <thread>

#include "common/config/endpoint.hpp"
#include "common/config/environment.hpp"
#include "common/config/values.hpp"

namespace allsum::nccl {
namespace {

template <class Value, class Parser, class... Limits>
void read(Value& value, const char* name, Parser parse, Limits... limits) {
  if (const auto text = config::variable(name)) value = static_cast<Value>(parse(name, *text, limits...));
}

}  // namespace

NetSettings read_net_settings() {
  NetSettings settings;
  settings.threads = std::clamp(std::thread::hardware_concurrency(), 1U, 8U);
  read(settings.sockets, "ALLSUM_NET_SOCKETS", config::parse_integer, 1, int64_t{kMaxDataSockets});
  read(settings.threads, "ALLSUM_NET_THREADS", config::parse_integer, 1, 64);
  read(settings.balance, "ALLSUM_NET_BALANCE", config::parse_switch);
  settings.socket_tuning = net::socket_tuning_from_environment();
  read(settings.direct_bytes, "ALLSUM_NET_DIRECT_BYTES", config::parse_bytes);
  read(settings.inline_payload, "ALLSUM_NET_INLINE", config::parse_switch);
  read(settings.speed, "ALLSUM_NET_SPEED", config::parse_integer, 1, 100'000'000);
  read(settings.peer_timeout, "ALLSUM_NET_TIMEOUT", config::parse_duration);
  read(settings.accept_timeout, "ALLSUM_TIMEOUT", config::parse_duration);
  return settings;
}

PoolSettings read_pool_settings() {
  PoolSettings settings;
  if (const auto servers = config::variable("ALLSUM_SERVERS")) {
    const auto pool = config::parse_pool("ALLSUM_SERVERS", *servers);
    settings.tuning.reducers = static_cast<uint32_t>(pool.size());
    if (std::ranges::all_of(pool, [](const config::Endpoint& e) { return e.host == "127.0.0.1"; })) {
      for (const config::Endpoint& reducer : pool) settings.loopback_mark += reducer.port;
    }
  }
  read(settings.tuning.least_bytes, "ALLSUM_NCCL_MIN_BYTES", config::parse_bytes);
  read(settings.tuning.reducer_link_percent, "ALLSUM_NCCL_REDUCER_LINK", config::parse_integer, 1, 100'000);
  read(settings.wait, "ALLSUM_NCCL_POOL_WAIT", config::parse_duration);
  return settings;
}

}  // namespace allsum::nccl
