#pragma once

#include <atomic>
#include <cstdint>
#include <vector>

namespace allsum::client {

// What allsum_counters reports. Any thread may read them.
struct CommCounters {
  struct PerReducer {
    std::atomic<uint64_t> bytes_sent = 0;
    std::atomic<uint64_t> bytes_received = 0;
    std::atomic<bool> in_use = true;
    std::atomic<int> draining_lanes = 0;  // see WorkerLane::fence
  };

  explicit CommCounters(size_t pool_size) : reducers(pool_size) {}

  std::vector<PerReducer> reducers;
  std::atomic<uint64_t> zero_bytes_skipped = 0;
  std::atomic<uint64_t> failovers = 0;
  std::atomic<uint64_t> rejoins = 0;
  std::atomic<uint64_t> chunks_replayed = 0;
  std::atomic<uint64_t> partial_chunks_dropped = 0;
  std::atomic<uint64_t> zero_copy_sends = 0;
  // Reads that returned bytes. On a very slow link this shows progress between one chunk and the next.
  std::atomic<uint64_t> reads = 0;
  std::atomic<uint64_t> writes = 0;
};

}  // namespace allsum::client
