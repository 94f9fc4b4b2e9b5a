#pragma once

#include <optional>
#include <span>
#include <string>
#include <vector>

#include "common/base/time.hpp"
#include "common/config/endpoint.hpp"
#include "common/net/handshake.hpp"
#include "proto/snapshot.hpp"

namespace allsum::cli {

struct StatusReply {
  std::string address;
  std::optional<proto::Snapshot> snapshot;
  std::string error;     // why there is no snapshot
  bool refused = false;  // trying again would not help
  Time began{};          // when the snapshot started to arrive
};

// Reads the token and ALLSUM_ENCRYPT. Throws std::invalid_argument.
net::Credentials credentials_from_environment();

// Asks all reducers at once, and gives each `limit` to answer.
std::vector<StatusReply> query_status(std::span<const config::Endpoint> pool,
                                      const net::Credentials& credentials, Duration limit);

}  // namespace allsum::cli
