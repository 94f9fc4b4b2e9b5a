#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "common/base/time.hpp"
#include "common/config/settings.hpp"
#include "proto/messages.hpp"
#include "proto/ranks.hpp"
#include "proto/schedule.hpp"
#include "proto/types.hpp"

namespace allsum::client {

inline constexpr size_t kFirstWindowBytes = 8 << 20;

// For a communicator that is one of a host's rails. It leaves warnings about ranks to the world communicator.
struct RailSettings {
  size_t index = 0;
  // Rail 0 finds the capacity for all, since the links show only what all rails do together. 0 until it has
  // begun.
  std::atomic<uint16_t>* capacity = nullptr;
};

// One communicator's settings, fixed when it is created.
struct CoreSettings {
  std::string job;  // with the restart count and ordinal, where those apply
  uint16_t rank = 0;
  uint16_t world_size = 1;
  proto::RankLabels labels;
  std::string launch;  // these two as in allsum_options
  std::optional<int> global_rank;
  std::vector<std::string> reducers;  // the entries of ALLSUM_SERVERS, sorted
  uint64_t rank_incarnation = 1;      // random; tells this communicator from any other that claims its rank

  uint32_t generation = 0;  // these four as in the Join
  uint64_t attempt = 0;
  std::string open_as;
  bool is_joiner = false;
  std::vector<uint64_t> invited;       // the parties that this rank has invited to this generation
  uint16_t first_joiner = UINT16_MAX;  // the ranks from this one on are new in this generation
  bool settles = true;                 // with the others after it has lost a rank; if not, it ends at once

  uint64_t host = 0;
  bool combines = false;  // with the other ranks of its host
  std::optional<RailSettings> rail;
  proto::OwnReducer own_reducer;                // this host's, to announce through the pool
  std::vector<proto::OwnReducer> own_reducers;  // those of the job's hosts that are known from the start
  size_t most_own_reducers = proto::kMaxOwnReducers;
  size_t most_unused_entries = 256;  // of a view, before it is compacted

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
  proto::Wire wire = config::kSettings.wire.default_value();

  Duration timeout = config::kSettings.timeout.default_value();
  Duration join_timeout = config::kSettings.timeout.default_value();
  Duration silence = config::kSettings.silence.default_value();            // the limit for a reducer
  Duration host_silence = config::kSettings.host_silence.default_value();  // the limit for a worker's host
};

}  // namespace allsum::client
