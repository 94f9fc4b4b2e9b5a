#pragma once

#include <span>
#include <tuple>
#include <vector>

#include "proto/chunk.hpp"
#include "proto/status.hpp"

namespace allsum::proto {

// The payload of a kFault frame: why a reducer cannot combine the ranks' frames of one chunk. The reducer
// sends only these facts, and each worker words them with its own rank labels.
struct Disagreement {
  // The ranks that sent the same header.
  struct HeaderGroup {
    ChunkHeader header;
    Ranks ranks;
    static auto fields(auto& m) { return std::tie(m.header, m.ranks); }
  };
  static constexpr size_t kMaxGroups = 6;  // on the wire

  Ranks malformed;  // ranks whose frame breaks the protocol
  std::vector<HeaderGroup> groups;
  static auto fields(auto& m) { return std::tie(m.malformed, m.groups); }

  // Ranks must be added in ascending order.
  void add(uint16_t rank, const ChunkHeader& header);
};

// The kMismatch failure for the payload of a kFault frame. It blames the ranks outside the largest group.
Failure explain_fault(std::span<const std::byte> payload, size_t world_size, const RankLabels& labels);

}  // namespace allsum::proto
