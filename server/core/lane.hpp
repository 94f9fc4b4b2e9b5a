#pragma once

#include <sys/uio.h>

#include <atomic>
#include <cstddef>
#include <memory>
#include <optional>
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
  proto::Ranks departed;    // the lane neither waits for these nor serves them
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
// A lane outlives a change of view. Each rank then sends a fence, and once one has come the lane drops what
// any rank sent before its own.
//
// Its buffers are small and fixed. A rank that runs ahead fills its own and is then held back by TCP; the
// slowest rank always has room, so the lane never waits on itself. It belongs to one thread.
class ReducerLane {
 public:
  ReducerLane(const LaneShape& shape, TrafficCounters& traffic, LaneStats* stats = nullptr);

  void trust_payloads_of(size_t rank) { inputs_[rank].trust_payloads(); }
  std::span<std::byte> room(size_t rank) {
    return !ranks_[rank].has_departed ? inputs_[rank].room() : std::span<std::byte>();
  }
  void received(size_t rank, size_t bytes);

  // Sums the chunks that every rank has delivered. If true, any rank may have new results or new room.
  bool advance();

  bool has_outgoing(size_t rank) const {
    return ranks_[rank].next < produced_ || (ranks_[rank].echo && ranks_[rank].next != kDropped);
  }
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
  struct RankState {
    uint64_t epoch = 0;  // of its last fence
    bool has_departed = false;
    bool is_ready = false;                   // its next frame is here, and is to be combined
    uint64_t next = 0;                       // the result to send it
    size_t offset = 0;                       // in the frame that it is being sent
    std::optional<proto::ChunkHeader> echo;  // its fence, to be sent back in front of the result `echo_at`
    uint64_t echo_at = 0;
  };
  static constexpr uint64_t kDropped = UINT64_MAX;

  ResultSlot& result(uint64_t number) { return results_[number % results_.size()]; }
  uint64_t sendable(const RankState& rank) const { return rank.echo ? rank.echo_at : produced_; }
  void look_at(size_t rank);
  void produce(ResultSlot& slot);

  TrafficCounters& traffic_;
  LaneStats* stats_;
  proto::Ranks present_;
  Combiner combiner_{present_};
  std::vector<proto::ChunkReader> inputs_;
  std::vector<RankState> ranks_;
  std::vector<ResultSlot> results_;
  std::unique_ptr<std::byte[]> payloads_;
  size_t missing_;    // ranks that are not ready
  size_t listeners_;  // ranks that have not been dropped
  uint64_t produced_ = 0;
  uint64_t epoch_ = 0;
  bool faulted_ = false;  // nothing more is summed in this epoch
  bool has_damage_ = false;
  bool has_skipped_ = false;     // since the last advance()
  uint64_t received_bytes_ = 0;  // these three gather here, to be added to `traffic_` once a batch
  uint64_t sent_bytes_ = 0;
  uint64_t chunks_ = 0;
  ThreadChecker thread_;
};

}  // namespace allsum::server
