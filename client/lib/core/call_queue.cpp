#include "client/lib/core/call_queue.hpp"

#include <algorithm>

namespace allsum::client {

using proto::Status;

namespace {

// The least in flight for each reducer: one chunk going there, one being summed, and one coming back.
constexpr size_t kLeastChunksPerReducer = 3;
// The least in flight in all. A reducer that many ranks share answers slowly, so the measured rate alone
// would starve it.
constexpr size_t kLeastChunks = 16;

}  // namespace

CallQueue::CallQueue(const CoreSettings& settings, Wakers wakers)
    : settings_(settings),
      wakers_(std::move(wakers)),
      replay_buffer_(settings.window, settings.chunk_bytes),
      slots_(settings.window),
      tasks_(settings.io_threads) {}

uint64_t CallQueue::post(proto::Call call, const void* in, void* out) {
  const proto::CallLayout layout(call, settings_.world_size, settings_.reducers.size(),
                                 settings_.chunk_bytes);
  const std::lock_guard lock(mutex_);
  if (failed_) return 0;
  call.number = posted_calls_ + 1;
  calls_.push_back({call, layout, static_cast<const std::byte*>(in), static_cast<std::byte*>(out), posted_,
                    posted_ + layout.chunks()});
  posted_ += layout.chunks();
  posted_calls_ = call.number;
  if (hold_from_ != kNoChunk) wakers_.control();
  dispatch(kNoThread);
  return call.number;
}

Status CallQueue::test(uint64_t call) const {
  // No call finishes once `failed_` is set, so reading it first never shows a finished call as failed.
  const bool failed = failed_;
  if (call <= finished_calls_) return Status::kOk;
  return failed ? failure_.status : Status::kInProgress;
}

Status CallQueue::wait(uint64_t call, std::optional<Duration> limit) {
  const auto settled = [&] { return test(call) != Status::kInProgress; };
  if (!settled()) {
    std::unique_lock lock(mutex_);
    if (limit) {
      finished_.wait_for(lock, *limit, settled);
    } else {
      finished_.wait(lock, settled);  // the control thread fails a call that makes no progress
    }
  }
  return test(call);
}

void CallQueue::exchange(size_t io_thread, std::span<const uint64_t> answered, std::vector<ChunkTask>& tasks,
                         Time now) {
  std::unique_lock lock(mutex_);
  bool any_finished = false;
  if (!answered.empty()) {
    for (const uint64_t chunk : answered) {
      slot(chunk).held = chunk;
      slot(chunk).answered = true;
      if (schedule_)
        sampler_.on_answered(chunk, schedule_->reducer_of(chunk), slot(chunk).bytes, slot(chunk).sent_at,
                             now);
    }
    for (; first_unanswered_ < next_to_send_ && slot(first_unanswered_).answered; ++first_unanswered_)
      pacer_.on_answered(slot(first_unanswered_).bytes);
    while (slot(first_missing_).held == first_missing_) ++first_missing_;
    any_finished = finish_calls();
    if (first_missing_ == fault_chunk_) wakers_.control();
    dispatch(io_thread, now);
    pacer_.measure(next_to_send_ < posted_, now);
    sampler_.end_batch(first_unanswered_, next_to_send_, posted_, now);
  }
  tasks.swap(tasks_[io_thread]);
  lock.unlock();
  if (any_finished) finished_.notify_all();
}

bool CallQueue::finish_calls() {
  const uint64_t before = finished_calls_;
  for (; !calls_.empty() && calls_.front().end_chunk <= first_missing_; calls_.pop_front()) ++finished_calls_;
  return finished_calls_ != before;
}

void CallQueue::dispatch(size_t awake_thread, std::optional<Time> now) {
  if (!schedule_ || !pacer_.is_open()) return;
  const uint64_t end = std::min({posted_, hold_from_, first_unanswered_ + settings_.window});
  for (; next_to_send_ < end && pacer_.has_room(); ++next_to_send_) {
    ChunkTask task = task_for(next_to_send_);
    task.lane = schedule_->lane_of(next_to_send_);
    slot(next_to_send_).bytes = task.header.bytes;
    slot(next_to_send_).answered = false;
    slot(next_to_send_).sent_at = now;
    pacer_.on_sent(task.header.bytes);

    const size_t thread = task.lane % tasks_.size();
    if (tasks_[thread].empty() && thread != awake_thread) wakers_.io(thread);
    tasks_[thread].push_back(task);
  }
}

ChunkTask CallQueue::task_for(uint64_t chunk) {
  if (chunk < first_missing_ || slot(chunk).held == chunk) {
    return {.header = replay_buffer_.header(chunk), .input = replay_buffer_.payload(chunk), .replay = true};
  }

  const uint64_t first_call = calls_.front().call.number;
  dispatching_call_ = std::max(dispatching_call_, first_call);
  while (calls_[dispatching_call_ - first_call].end_chunk <= chunk) ++dispatching_call_;
  const PostedCall& posted = calls_[dispatching_call_ - first_call];
  const proto::CallLayout::Extent extent = posted.layout.extent(chunk - posted.first_chunk);

  ChunkTask task{{.chunk = chunk,
                  .call = posted.call,
                  .bytes = static_cast<uint32_t>(extent.count * size_of(posted.call.wire))}};
  proto::Call& call = task.header.call;
  call.root = extent.root;
  const auto offset = [&](proto::Kind has_a_part_per_rank) {
    return (extent.offset + (call.kind == has_a_part_per_rank ? extent.root * call.count : 0)) *
           size_of(call.dtype);
  };
  if (proto::contributes(call, settings_.rank)) {
    task.header.form = proto::Form::kInput;
    task.input = posted.in + offset(proto::Kind::kReduceScatter);
  }
  // The root of a broadcast or all-gather receives nothing, but its own part belongs in its output.
  if (proto::receives(call, settings_.rank) || !reduces(call.kind))
    task.output = posted.out + offset(proto::Kind::kAllGather);
  return task;
}

void CallQueue::note_fault(uint64_t chunk, proto::Failure fault) {
  const std::lock_guard lock(mutex_);
  // Only the earliest fault counts. After a mismatch the ranks number their chunks differently, so later
  // faults would mislead.
  if (chunk >= fault_chunk_) return;
  fault_chunk_ = chunk;
  fault_ = std::move(fault);
  wakers_.control();
}

CallQueue::Progress CallQueue::progress() const {
  const std::lock_guard lock(mutex_);
  Progress progress{first_unanswered_, first_missing_, next_to_send_, posted_calls_, next_to_send_ < posted_};
  if (!calls_.empty()) progress.oldest_call = calls_.front().call;
  if (first_missing_ >= fault_chunk_) progress.fault = fault_;
  return progress;
}

uint64_t CallQueue::first_unanswered_by(size_t reducer) const {
  const std::lock_guard lock(mutex_);
  for (uint64_t chunk = first_unanswered_; schedule_ && chunk < next_to_send_; ++chunk) {
    if (schedule_->reducer_of(chunk) == reducer && !slots_[chunk % slots_.size()].answered) return chunk;
  }
  return kNoChunk;
}

std::optional<RateSample> CallQueue::take_sample() {
  const std::lock_guard lock(mutex_);
  return sampler_.take();
}

void CallQueue::hold_later_calls(bool hold) {
  control_thread_.check();
  const std::lock_guard lock(mutex_);
  if (hold == (hold_from_ != kNoChunk)) return;
  hold_from_ = hold ? posted_ : kNoChunk;
  dispatch(kNoThread);
}

bool CallQueue::can_resume_from(uint64_t first_chunk) const {
  const std::lock_guard lock(mutex_);
  if (first_chunk > first_missing_) return false;
  for (uint64_t chunk = first_chunk; chunk < first_missing_; ++chunk) {
    if (slots_[chunk % slots_.size()].held != chunk) return false;
  }
  return true;
}

void CallQueue::resume(uint64_t first_chunk, const proto::Schedule& schedule, Duration round_trip) {
  control_thread_.check();
  const std::lock_guard lock(mutex_);
  schedule_ = schedule;
  first_unanswered_ = next_to_send_ = first_chunk;
  dispatching_call_ = 0;
  hold_from_ = kNoChunk;
  pacer_.restart(std::max(kLeastChunks, kLeastChunksPerReducer * schedule.width()) * settings_.chunk_bytes,
                 settings_.window * settings_.chunk_bytes, round_trip);
  sampler_.restart(settings_.reducers.size(), schedule.width(), round_trip);
  dispatch(kNoThread);
}

void CallQueue::halt() {
  control_thread_.check();
  const std::lock_guard lock(mutex_);
  schedule_.reset();
  for (std::vector<ChunkTask>& tasks : tasks_) tasks.clear();
}

void CallQueue::fail(proto::Failure failure) {
  control_thread_.check();
  const std::lock_guard lock(mutex_);
  if (failed_) return;
  failure_ = std::move(failure);
  failed_ = true;
  finished_.notify_all();
}

}  // namespace allsum::client
