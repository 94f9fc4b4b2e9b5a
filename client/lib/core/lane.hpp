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
// the ReplayBuffer. It has its own limit on bytes in flight, so that a lane that is held up takes nothing
// from the others. It belongs to one I/O thread.
class WorkerLane {
 public:
  // Large enough for a system call to be worth its cost, and small enough to stay in cache.
  static constexpr size_t kBatchBytes = 256 << 10;

  WorkerLane(const CoreSettings& settings, CallQueue& call_queue, CommCounters& counters, size_t reducer);
  WorkerLane(const WorkerLane&) = delete;
  WorkerLane& operator=(const WorkerLane&) = delete;
  ~WorkerLane();

  size_t reducer() const { return reducer_; }
  void add(const ChunkTask& task) {
    tasks_.push_back({task});
    waiting_ += task.header.bytes;
  }
  // The view has changed. The lane forgets its tasks, finishes the batch that it is writing, and sends a
  // fence. It ignores answers until the fence comes back, and counts as draining meanwhile if any may come.
  void fence();

  bool has_outgoing() const;
  // Dense input goes straight from the user's buffer.
  std::span<const iovec> outgoing(Time now);
  // Whether the bytes of outgoing() stay unchanged until they are answered, as a zero-copy send needs.
  bool outgoing_is_stable() const { return is_stable_; }
  // True if that was all of outgoing().
  bool sent(size_t bytes);

  // Where the next bytes go. It may be in `shared`, which is the thread's again after received().
  std::span<std::byte> room(std::span<std::byte> shared = {}) {
    reader_.borrow(shared);
    return reader_.room();
  }
  // Puts whole answers in place and adds them to `answers`. A failure ends the lane.
  std::optional<proto::Failure> received(size_t bytes, std::vector<Answer>& answers);

 private:
  static constexpr size_t kBatch = 64;

  struct QueuedTask : ChunkTask {
    Time sent_at{};
    size_t end_part = 0;  // in the batch that sends it
  };

  void prepare_batch(Time now);
  void add_part(const void* data, size_t bytes) { parts_[end_part_++] = {const_cast<void*>(data), bytes}; }
  std::optional<proto::Failure> take_frame(std::vector<Answer>& answers);
  bool is_answer_to(const ChunkTask& task, const proto::ChunkHeader& answer) const;
  void store_answer(const ChunkTask& task, const proto::ChunkHeader& answer, const std::byte* payload);
  void set_draining(bool is_draining);

  const CoreSettings& settings_;
  CallQueue& call_queue_;
  CommCounters& counters_;
  size_t reducer_;
  CommCounters::PerReducer& reducer_counters_;
  ThreadChecker io_thread_;

  std::vector<QueuedTask> tasks_;
  size_t answered_ = 0;  // these three are indices into tasks_
  size_t sent_ = 0;
  size_t prepared_ = 0;
  size_t in_flight_ = 0;  // the bytes from `answered_` to `prepared_`
  size_t waiting_ = 0;    // and those after it

  enum class FenceState { kDue, kSent, kBack };
  FenceState fence_state_ = FenceState::kDue;
  uint64_t epoch_;
  proto::ChunkHeader fence_;
  bool is_draining_ = false;

  std::array<iovec, 2 * kBatch + 2> parts_{};  // a header and a payload for each task, a fence and a plan
  size_t next_part_ = 0;
  size_t end_part_ = 0;
  bool is_stable_ = false;
  size_t buffer_bytes_;
  std::unique_ptr<std::byte[]> scratch_;

  proto::ChunkReader reader_;
};

}  // namespace allsum::client
