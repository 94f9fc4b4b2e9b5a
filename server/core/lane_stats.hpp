#pragma once

#include <atomic>
#include <memory>
#include <optional>
#include <span>

#include "common/base/thread_checker.hpp"
#include "proto/chunk_reader.hpp"
#include "server/core/job_stats.hpp"

namespace allsum::server {

// A chunk that some ranks have delivered and others have not.
struct OpenChunk {
  std::shared_ptr<const JobStats> job;
  proto::ChunkHeader header;
  Duration age;
  proto::Ranks awaited;
};

// The ranks whose next frame is not wholly here.
proto::Ranks incomplete_ranks(std::span<const proto::ChunkReader> parts);

// Observes one lane and reports to the job's JobStats. A chunk costs at most three readings of the clock and
// one pass over the sum, whatever the number of ranks. It belongs to the lane's thread.
class LaneStats {
 public:
  // `calls` is the reducer's counter of calls served.
  LaneStats(std::shared_ptr<JobStats> job_stats, std::atomic<uint64_t>& calls, Time (*clock)());

  // ---- For the lane. `missing` counts the ranks whose next chunk is not wholly here. ----

  void delivered(size_t rank, size_t missing);
  void summed(std::span<const proto::ChunkReader> parts, const proto::ChunkHeader& result,
              const std::byte* payload);
  // After one or more chunks were summed.
  void advanced(size_t missing);

  // ---- For the thread that serves the lane ----

  // Adds the counts of calls and bytes to JobStats. They gather here first, so that a chunk takes no lock.
  void publish();
  std::optional<OpenChunk> open_chunk(std::span<const proto::ChunkReader> parts) const;

 private:
  void start_clocks(size_t missing);

  std::shared_ptr<JobStats> job_stats_;
  std::atomic<uint64_t>& calls_;
  Time (*clock_)();
  size_t world_size_;
  // When the chunk at the front had come from one rank, and from half of them.
  std::optional<Time> first_arrived_;
  std::optional<Time> half_arrived_;
  uint64_t first_call_ = 0;
  uint64_t last_call_ = 0;
  uint64_t result_bytes_ = 0;
  ThreadChecker thread_;
};

}  // namespace allsum::server
