#pragma once

#include <cstddef>
#include <cstdint>
#include <string>
#include <vector>

#include "common/base/time.hpp"
#include "proto/types.hpp"

namespace allsum::client {

// One communicator's settings, fixed when it is created.
struct CoreSettings {
  std::string job;  // with the restart count and ordinal, where those apply
  uint16_t rank = 0;
  uint16_t world_size = 1;
  std::vector<std::string> reducers;  // their addresses, in the order that all ranks share
  uint64_t rank_incarnation = 1;      // random; tells this communicator from any other that claims its rank

  // Small chunks fill a slow link's pipeline quickly. Fast links lose nothing by them, as one system call
  // moves many.
  size_t chunk_bytes = 16 << 10;
  size_t window = 1024;  // chunks that may be in flight, and that are kept for replay
  size_t lanes = 4;      // to ask of each reducer
  size_t io_threads = 1;
  bool balances = true;
  bool skips_zeros = true;
  proto::Dtype fp32_wire = proto::Dtype::kFloat32;

  Duration timeout = std::chrono::seconds(600);
  Duration join_timeout = std::chrono::seconds(600);
  Duration silence = std::chrono::seconds(5);        // before the job goes on without a reducer
  Duration host_silence = std::chrono::seconds(60);  // before a worker's host counts as lost
};

}  // namespace allsum::client
