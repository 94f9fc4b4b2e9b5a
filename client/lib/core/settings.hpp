#pragma once

#include <cstddef>
#include <cstdint>
#include <string>
#include <vector>

#include "common/base/time.hpp"
#include "common/config/settings.hpp"
#include "proto/ranks.hpp"
#include "proto/schedule.hpp"
#include "proto/types.hpp"

namespace allsum::client {

inline constexpr size_t kFirstWindowBytes = 8 << 20;

// One communicator's settings, fixed when it is created.
struct CoreSettings {
  // The one of `io_threads` that serves a lane.
  size_t thread_of(proto::LaneId lane) const {
    return (lane.index * reducers.size() + lane.reducer) % io_threads;
  }

  std::string job;  // with the restart count and ordinal, where those apply
  uint16_t rank = 0;
  uint16_t world_size = 1;
  proto::RankLabels labels;
  std::vector<std::string> reducers;  // their addresses, in the order that all ranks share
  uint64_t rank_incarnation = 1;      // random; tells this communicator from any other that claims its rank

  // A job starts with the first of each pair, and rank 0 moves it towards the second as the rate needs.
  size_t chunk_bytes = config::kSettings.chunk.default_value();
  size_t least_chunk_bytes = chunk_bytes;
  size_t window = kFirstWindowBytes / chunk_bytes;  // in chunks
  size_t most_window = window;
  size_t lanes = 1;  // to ask of each reducer
  size_t most_lanes = lanes;
  size_t io_threads = 1;
  bool encrypts = false;
  bool balances = config::kSettings.balance.default_value();
  bool skips_zeros = config::kSettings.skip_zeros.default_value();
  proto::Dtype fp32_wire = config::kSettings.wire.default_value();

  Duration timeout = config::kSettings.timeout.default_value();
  Duration join_timeout = config::kSettings.timeout.default_value();
  Duration silence = config::kSettings.silence.default_value();            // the limit for a reducer
  Duration host_silence = config::kSettings.host_silence.default_value();  // the limit for a worker's host
};

}  // namespace allsum::client
