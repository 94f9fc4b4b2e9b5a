// Bounds that both sides of the protocol enforce. docs/protocol.md lists them for users.
#pragma once

#include <cstddef>
#include <cstdint>

namespace allsum::proto {

inline constexpr uint16_t kDefaultPort = 29600;

inline constexpr size_t kMaxRanks = 4096;
inline constexpr size_t kMaxReducers = 1024;
inline constexpr size_t kMaxViewEntries = 1536;  // reducers in use, and those that have gone
inline constexpr size_t kMaxOwnReducers = 256;
inline constexpr size_t kMaxJoiners = 256;  // parties that are taken in at once
inline constexpr size_t kMaxSecret = 32;
inline constexpr size_t kMaxLanes = 16;  // of one job on one reducer
inline constexpr size_t kMaxJobName = 256;
inline constexpr size_t kMaxText = 2048;      // any other string on the wire
inline constexpr size_t kMaxLongWaits = 256;  // that a reducer remembers of one job
inline constexpr size_t kMinChunkBytes = 8;
inline constexpr size_t kMaxChunkBytes = size_t{1} << 20;
inline constexpr uint64_t kMaxCount = uint64_t{1} << 47;  // keeps byte offsets of any call within 63 bits

}  // namespace allsum::proto
