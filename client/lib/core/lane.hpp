#pragma once

#include <sys/uio.h>

#include <array>
#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "client/lib/core/call_queue.hpp"
#include "client/lib/core/counters.hpp"
#include "common/base/thread_checker.hpp"
#include "proto/chunk_reader.hpp"

namespace allsum::client {

// This rank's end of one lane: it turns tasks into bytes, and answers into results in the user's buffer and
// the ReplayBuffer. It lasts for one view. The control thread creates and destroys it, and one I/O thread
// uses it.
class WorkerLane {
 public:
  WorkerLane(const CoreSettings& settings, CallQueue& call_queue, CommCounters& counters, size_t reducer);
  WorkerLane(const WorkerLane&) = delete;
  WorkerLane& operator=(const WorkerLane&) = delete;
  ~WorkerLane();

  size_t reducer() const { return reducer_; }
  void add(const ChunkTask& task) { tasks_.push_back(task); }

  bool has_outgoing() const { return sent_ < tasks_.size(); }
  // Dense input goes straight from the user's buffer.
  std::span<const iovec> outgoing();
  // Whether the bytes of outgoing() stay unchanged until they are answered, as a zero-copy send needs.
  bool outgoing_is_stable() const { return scratch_used_ == 0; }
  // True if that was all of outgoing().
  bool sent(size_t bytes);

  std::span<std::byte> room() { return reader_.room(); }
  // Puts whole answers in place and adds their chunks to `answered`. A failure ends the lane.
  std::optional<proto::Failure> received(size_t bytes, std::vector<uint64_t>& answered);

 private:
  static constexpr size_t kBatch = 32;

  void prepare_batch();
  bool is_answer_to(const ChunkTask& task, const proto::ChunkHeader& answer) const;
  void store_answer(const ChunkTask& task, const proto::ChunkHeader& answer, const std::byte* payload);

  const CoreSettings& settings_;
  CallQueue& call_queue_;
  CommCounters& counters_;
  size_t reducer_;
  ThreadChecker io_thread_;

  std::vector<ChunkTask> tasks_;
  size_t answered_ = 0;  // these two are indices into tasks_
  size_t sent_ = 0;

  std::array<iovec, 2 * kBatch> parts_{};  // a header and a payload for each
  size_t next_part_ = 0;
  size_t end_part_ = 0;
  size_t scratch_used_ = 0;
  size_t scratch_bytes_;
  std::unique_ptr<std::byte[]> scratch_;

  proto::ChunkReader reader_;
};

}  // namespace allsum::client
