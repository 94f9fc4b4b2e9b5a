#pragma once

#include <sys/uio.h>

#include <atomic>
#include <cstddef>
#include <memory>
#include <span>
#include <vector>

#include "common/base/thread_checker.hpp"
#include "proto/chunk_reader.hpp"
#include "server/core/combine.hpp"

namespace allsum::server {

class LaneStats;

struct LaneShape {
  size_t world_size = 0;
  size_t chunk_bytes = 0;
  size_t buffer_bytes = 0;  // for each rank's input, and once more for the results
};

// Written by lanes, read by any thread. Bytes are payload.
struct TrafficCounters {
  std::atomic<uint64_t> received_bytes = 0;
  std::atomic<uint64_t> sent_bytes = 0;
  std::atomic<uint64_t> chunks = 0;
  std::atomic<uint64_t> calls = 0;
};

// One stream of chunks from every rank of a job, and the stream of results back. All ranks send a lane the
// same chunks in the same order, so it only ever looks at the front of each stream.
//
// Its buffers are small and fixed. A rank that runs ahead fills its own and is then held back by TCP; the
// slowest rank always has room, so the lane never waits on itself. It belongs to one thread.
class ReducerLane {
 public:
  ReducerLane(const LaneShape& shape, TrafficCounters& traffic, LaneStats* stats = nullptr);

  std::span<std::byte> room(size_t rank) { return inputs_[rank].room(); }
  void received(size_t rank, size_t bytes);

  // Sums the chunks that every rank has delivered. If true, any rank may have new results or new room.
  bool advance();

  bool has_outgoing(size_t rank) const { return outputs_[rank].next < produced_; }
  // Fills `parts` with what is due to `rank`, and returns those that it used.
  std::span<iovec> outgoing(size_t rank, std::span<iovec> parts);
  void sent(size_t rank, size_t bytes);

  // The rank's connection has ended. Finished results still go to the others.
  void drop(size_t rank);

  std::span<const proto::ChunkReader> inputs() const { return inputs_; }

 private:
  struct ResultSlot {
    proto::ChunkHeader header;
    proto::ChunkHeader receipt;  // a header without payload, for ranks that do not receive this chunk
    std::byte* payload = nullptr;
    size_t unsent_to = 0;  // how many ranks it has yet to be sent to

    const proto::ChunkHeader& header_for(size_t rank) const;
  };
  struct Output {
    uint64_t next = 0;
    size_t offset = 0;
  };
  static constexpr uint64_t kDropped = UINT64_MAX;

  ResultSlot& result(uint64_t number) { return results_[number % results_.size()]; }

  TrafficCounters& traffic_;
  LaneStats* stats_;
  Combiner combiner_;
  std::vector<proto::ChunkReader> inputs_;
  std::vector<Output> outputs_;
  std::vector<ResultSlot> results_;
  std::unique_ptr<std::byte[]> payloads_;
  size_t incomplete_;  // ranks whose next frame is not wholly here
  size_t listeners_;   // ranks that have not been dropped
  uint64_t produced_ = 0;
  bool faulted_ = false;
  ThreadChecker thread_;
};

}  // namespace allsum::server
