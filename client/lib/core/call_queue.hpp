#pragma once

#include <atomic>
#include <bitset>
#include <deque>
#include <functional>
#include <mutex>
#include <optional>
#include <span>
#include <vector>

#include "client/lib/core/call_meter.hpp"
#include "client/lib/core/dealer.hpp"
#include "client/lib/core/outcomes.hpp"
#include "client/lib/core/pacer.hpp"
#include "client/lib/core/rate_sampler.hpp"
#include "client/lib/core/replay_buffer.hpp"
#include "client/lib/core/settings.hpp"
#include "common/base/thread_checker.hpp"
#include "proto/messages.hpp"
#include "proto/schedule.hpp"
#include "proto/status.hpp"
#include "proto/view.hpp"

namespace allsum::client {

// One chunk for a lane to send, and where its answer goes.
struct ChunkTask {
  proto::ChunkHeader header;
  size_t count = 0;                         // of its values in the user's buffers
  const std::byte* input = nullptr;         // in the user's buffer, or for a replay in the ReplayBuffer
  std::byte* output = nullptr;              // null if this rank has no use for the answer
  std::span<const std::byte> announcement;  // a kPlan frame to send first
  proto::LaneId lane;
  bool replay = false;
  bool may_borrow = false;  // see ReplayBuffer::borrow
};

struct Answer {
  uint64_t chunk;
  Time sent_at;
};

// A communicator's calls, as one sequence of chunks, and how far along it this rank is:
//
//   first_unanswered   the first chunk that has not been answered in this view
//   first_missing      the first whose result this rank does not hold; at least first_unanswered
//   next_to_send       the first that no lane has been given; at most first_unanswered + the plan's lead
//
// After a failover `first_unanswered` and `next_to_send` go back to the slowest rank's `first_missing`;
// `first_missing` goes back only at a cut. Users' threads, the I/O threads and the control thread all meet
// here, under one lock taken once a batch.
//
// Once ranks have departed, each Start cuts the sequence. The survivors fetch the chunks before the cut from
// one another and drop the calls after it. Then comes the roll call, an empty call whose answer shows that
// all have got that far. Only sums follow.
class CallQueue : public Outcomes {
 public:
  struct Wakers {
    std::function<void(size_t io_thread)> io;
    std::function<void()> control;
    std::function<void()> settled = [] {};  // a call has finished, or the communicator has ended
  };

  struct Progress {
    uint64_t first_unanswered = 0;
    uint64_t first_missing = 0;
    uint64_t next_to_send = 0;
    uint64_t calls = 0;
    bool has_backlog = false;                // posted chunks are still to be sent, so no rank has finished
    std::optional<proto::Call> oldest_call;  // the first that has not finished
    std::optional<proto::Failure> fault;     // a reducer's finding that the ranks disagree on that call
    uint64_t calls_begun = 0;                // that any lane has ever been given a chunk of
    size_t awaited_reducer = 0;              // the one that was sent `first_unanswered`
    bool is_whole = true;                    // the roll call of the latest cut has been answered
    bool wants_sum = false;
  };

  // What a view gives a rank to send on.
  struct Path {
    std::vector<proto::Schedule::Target> pool;
    size_t worker_hosts = 1;
    size_t window = 1;
    Duration round_trip{};
    size_t slots = 1;  // of the PoolDirectory
  };

  CallQueue(const CoreSettings& settings, Wakers wakers);

  // ---- For users' threads ----

  // Numbers the call, from 1, and returns that number; or 0 if the communicator has ended.
  uint64_t post(proto::Call call, const void* in, void* out);
  // Posts a call of the library's own and waits for it, before any of the user's. It has the number 0.
  proto::Status run_setup(const proto::Call& call, const void* in, void* out);
  // Also after the failure of such a call.
  bool is_setting_up() const { return is_setting_up_; }
  // From now on a call goes as a marker, one chunk with no bytes, which the reducers only match against the
  // other ranks'.
  void carry_only_markers() { carries_markers_ = true; }
  bool carries_markers() const { return carries_markers_; }
  // Adds `words` up over the ranks that have not departed, once the calls before have finished or been cut.
  // It is made again after each cut, until all survivors have the same result. One at a time.
  void begin_sum(std::vector<uint64_t> words);
  std::optional<std::vector<uint64_t>> take_sum();
  void wait_for_sum(Duration limit) const;
  bool has_been_cut() const { return has_been_cut_; }

  // ---- For I/O threads ----

  // The one that serves a lane.
  size_t thread_of(proto::LaneId lane) const {
    return (lane.index * first_shares_ + lane.reducer) % settings_.io_threads;
  }
  // Takes the chunks whose answers are in place, and swaps this thread's new tasks into the empty `tasks`.
  void exchange(size_t io_thread, std::span<const Answer> answers, std::vector<ChunkTask>& tasks, Time now);
  void note_fault(uint64_t chunk, proto::Failure fault);
  // False if the announcement breaks the protocol.
  bool on_announcement(uint64_t from, std::span<const std::byte> payload);
  ReplayBuffer& replay_buffer() { return replay_buffer_; }
  Pacer::Allowance allowance() const { return {lane_in_flight_, lane_batch_}; }
  uint64_t epoch() const { return epoch_; }
  void wake_control() const { wakers_.control(); }

  // ---- For the control thread ----

  Progress progress() const;
  // The first chunk that went to `reducer` in this view and has not come back, or kNoChunk.
  uint64_t first_unanswered_by(size_t reducer) const;
  CallMeter::Reading take_reading();
  // These four are for rank 0. A sample covers only chunks that were dealt by the latest balance.
  void set_balance(const Balance& balance);
  bool has_latest_balance() const;
  std::optional<RateSample> take_sample();
  size_t needed_window_bytes() const;
  // Keeps back the calls that have not begun, and wakes the control thread for them, until resume().
  void hold_later_calls(bool hold);
  // Whether this rank holds or can still send every chunk from `first_chunk` on.
  bool can_resume_from(uint64_t first_chunk) const;
  // See ViewAck.
  uint64_t reach(const proto::Ranks& departed) const;
  // While halted. Only chunks before `chunk` are sent for the calls that are posted.
  void cut(uint64_t chunk);
  void resume(uint64_t first_chunk, const Path& path);
  // Gives out no more tasks until resume(). Lanes may still report the answers that they have read. Calls
  // are cut anew if the view changes their cuts.
  void halt(const proto::View& next);
  // Fails the user's calls. To be called only once no lane could touch their buffers.
  void fail(proto::Failure failure);

 private:
  enum class Purpose : uint8_t { kUsers, kRollCall, kSum };
  enum class Stage : uint8_t { kWhole, kFetching, kRollCall };
  struct PostedCall {
    proto::Call call;
    proto::CallLayout layout;
    const std::byte* in;
    std::byte* out;
    uint64_t first_chunk;
    uint64_t end_chunk;
    uint64_t bytes;
    Purpose purpose;
  };
  struct Slot {
    uint64_t held = kNoChunk;  // the chunk that the ReplayBuffer has in this slot
    uint64_t call_end = 0;     // the rest is about the chunk in flight here
    uint32_t bytes = 0;
    uint16_t reducer = 0;
    bool sets_the_pace = false;
    CallMeter::Chunk metered;
    bool answered = false;
  };
  using Threads = std::bitset<config::kSettings.threads.most>;
  static constexpr uint64_t kNoChunk = proto::kNoChunk;

  Slot& slot(uint64_t chunk) { return slots_[chunk % slots_.size()]; }
  size_t chunk_bytes() const { return resizes_.back().chunk_bytes; }
  void enqueue(std::unique_lock<std::mutex> lock, const proto::Call& call, const void* in, void* out);
  void append(const proto::Call& call, const void* in, void* out, Purpose purpose);
  void drop_calls();
  void append_own_call();
  const proto::View::Resize& resize_of(const proto::Call& call) const;
  proto::CallLayout layout_of(const proto::Call& call) const;
  void resize_chunks(const proto::View::Resize& resize);
  void take_answers(std::span<const Answer> answers, Time now);
  // Gives the threads that it has given their first task. They are woken once the lock is free.
  Threads dispatch();
  void wake(const Threads& threads) const;
  ChunkTask task_for(uint64_t chunk);
  bool finish_calls();
  double mean_chunk_bytes() const;
  void fit_to_schedule();
  void publish_allowance();

  const CoreSettings& settings_;
  Wakers wakers_;
  ReplayBuffer replay_buffer_;
  ThreadChecker control_thread_;

  mutable std::mutex mutex_;
  std::deque<PostedCall> calls_;  // not finished
  std::vector<proto::View::Resize>
      resizes_;  // all are kept, since this rank may not have posted the calls between
  uint64_t calls_begun_ = 0;
  uint64_t begun_until_ = 0;  // the chunk after theirs
  uint64_t calls_bytes_ = 0;
  uint64_t dispatching_call_ = 0;
  std::vector<Slot> slots_;
  std::vector<std::vector<ChunkTask>> tasks_;  // for each I/O thread
  std::optional<Dealer> dealer_;               // empty while halted
  std::vector<std::byte> announcement_;        // of the last view, which a draining lane may still be writing
  Duration round_trip_{};
  size_t pool_slots_ = 1;
  Balance balance_;
  std::optional<uint64_t> sampling_since_;  // the Dealer's balance_since() when the sampler was restarted
  Pacer pacer_;
  RateSampler sampler_;
  CallMeter meter_;
  uint64_t first_unanswered_ = 0;
  uint64_t first_missing_ = 0;
  uint64_t next_to_send_ = 0;
  uint64_t pace_ = 0;  // the furthest chunk that a reducer with a large share has answered
  uint64_t posted_ = 0;
  uint64_t hold_from_ = kNoChunk;
  uint64_t fault_chunk_ = kNoChunk;
  proto::Failure fault_;
  uint64_t cut_ = kNoChunk;  // the latest
  Stage stage_ = Stage::kWhole;
  std::vector<uint64_t> addends_;  // of the sum that is wanted; empty if none is
  std::vector<uint64_t> sum_;

  // Written under the lock, and read without it.
  std::atomic<size_t> lane_in_flight_ = 0;
  std::atomic<size_t> lane_batch_ = 0;
  std::atomic<size_t> first_shares_ = 1;  // as the job starts, since a lane never changes its thread
  std::atomic<uint64_t> epoch_ = 0;
  std::atomic<bool> is_setting_up_ = false;
  std::atomic<bool> carries_markers_ = false;
  std::atomic<bool> has_been_cut_ = false;
  std::atomic<bool> has_sum_ = false;
};

}  // namespace allsum::client
