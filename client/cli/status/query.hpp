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
  size_t entry = 0;  // of the pool
  std::optional<proto::Snapshot> snapshot;
  std::string error;     // why there is no snapshot
  bool refused = false;  // trying again would not help
  Time began{};          // when the snapshot started to arrive
};

// Assembles a Snapshot from the messages that answer a StatusRequest.
class SnapshotReader {
 public:
  // False if the message is out of place. After the last one it fills in `whole`.
  bool take(const proto::Message& message, std::optional<proto::Snapshot>& whole) {
    const auto* reducer = std::get_if<proto::ReducerState>(&message);
    const auto* job = std::get_if<proto::JobState>(&message);
    const auto* rank = std::get_if<proto::RankState>(&message);
    if (!partial_) {
      if (reducer == nullptr) return false;
      partial_ = proto::Snapshot{*reducer};
    } else if (expects_rank()) {
      if (rank == nullptr) return false;
      partial_->jobs.back().ranks.push_back(*rank);
    } else {
      if (job == nullptr) return false;
      partial_->jobs.push_back({*job});
    }
    if (partial_->jobs.size() == partial_->reducer.jobs && !expects_rank()) whole.swap(partial_);
    return true;
  }

 private:
  bool expects_rank() const {
    return !partial_->jobs.empty() &&
           partial_->jobs.back().ranks.size() < partial_->jobs.back().state.world_size;
  }

  std::optional<proto::Snapshot> partial_;
};

// Reads the token and ALLSUM_ENCRYPT. Throws std::invalid_argument.
net::Credentials read_credentials(const std::optional<std::string>& token_file = {});

// Asks the reducers at all addresses of all entries at once, and gives each `limit` to answer.
std::vector<StatusReply> query_status(std::span<const config::Endpoint> pool,
                                      const net::Credentials& credentials, Duration limit);

}  // namespace allsum::cli
