#include "client/lib/core/lane.hpp"

#include <algorithm>
#include <utility>

#include "client/lib/core/payload.hpp"
#include "proto/disagreement.hpp"

namespace allsum::client {
namespace {

using proto::ChunkHeader;
using proto::Form;
using ReaderState = proto::ChunkReader::State;

proto::Failure wrong_answer() { return {proto::Status::kPoolLost, "it answered with the wrong chunk"}; }
proto::Failure damage(const char* text) { return {proto::Status::kPoolLost, text, true}; }

}  // namespace

WorkerLane::WorkerLane(const CoreSettings& settings, CallQueue& call_queue, CommCounters& counters,
                       size_t reducer)
    : settings_(settings),
      call_queue_(call_queue),
      counters_(counters),
      reducer_(reducer),
      reducer_counters_(counters.of_slot(reducer)),
      epoch_(call_queue.epoch()),
      buffer_bytes_(std::max(settings.chunk_bytes, std::min(kBatchBytes, kBatch * settings.chunk_bytes))),
      scratch_(std::make_unique_for_overwrite<std::byte[]>(buffer_bytes_)),
      reader_(settings.world_size, settings.chunk_bytes, 0) {
  if (settings.encrypts) reader_.trust_payloads();
}

WorkerLane::~WorkerLane() {
  if (reader_.holds_part_of_a_frame()) ++counters_.partial_chunks_dropped;
  set_draining(false);
}

void WorkerLane::fence() {
  io_thread_.check();
  if (answered_ < prepared_) set_draining(true);
  tasks_.clear();
  answered_ = sent_ = prepared_ = in_flight_ = waiting_ = 0;
  epoch_ = call_queue_.epoch();
  fence_state_ = FenceState::kDue;
}

void WorkerLane::set_draining(bool is_draining) {
  if (std::exchange(is_draining_, is_draining) == is_draining) return;
  reducer_counters_.draining_lanes += is_draining ? 1 : -1;
  if (!is_draining) call_queue_.wake_control();
}

bool WorkerLane::has_outgoing() const {
  if (next_part_ < end_part_ || fence_state_ == FenceState::kDue) return true;
  if (prepared_ == tasks_.size()) return false;
  // The allowance may be read half updated, and no answer would come to wake an idle lane.
  if (in_flight_ == 0) return true;
  const Pacer::Allowance allowance = call_queue_.allowance();
  return in_flight_ + std::min(waiting_ - tasks_[prepared_].header.bytes, allowance.batch) <
         allowance.in_flight;
}

std::span<const iovec> WorkerLane::outgoing(Time now) {
  io_thread_.check();
  if (next_part_ == end_part_) prepare_batch(now);
  return std::span(parts_).subspan(next_part_, end_part_ - next_part_);
}

void WorkerLane::prepare_batch(Time now) {
  next_part_ = end_part_ = 0;
  is_stable_ = fence_state_ != FenceState::kDue;
  if (fence_state_ == FenceState::kDue) {
    fence_ = {.chunk = epoch_, .form = Form::kFence};
    seal(fence_, nullptr);
    add_part(&fence_, sizeof fence_);
    fence_state_ = FenceState::kSent;
  }
  const size_t end = std::min(tasks_.size(), prepared_ + kBatch);
  const size_t limit = call_queue_.allowance().in_flight;
  size_t bytes = 0;
  for (; prepared_ < end && in_flight_ < limit && bytes + tasks_[prepared_].header.bytes <= buffer_bytes_;
       ++prepared_) {
    QueuedTask& task = tasks_[prepared_];
    ChunkHeader& header = call_queue_.replay_buffer().sent_header(task.header.chunk) = task.header;
    const std::byte* payload = task.input;
    if (task.replay) {
      ++counters_.chunks_replayed;
    } else if (header.form == Form::kInput) {
      payload = pack(header, task.input, task.count, &scratch_[bytes], settings_.skips_zeros);
      is_stable_ = is_stable_ && payload == task.input;
      if (payload_bytes(header) < header.bytes)
        counters_.zero_bytes_skipped += header.bytes - payload_bytes(header);
    }
    settings_.encrypts ? seal_header(header) : seal(header, payload);
    if (!task.announcement.empty()) add_part(task.announcement.data(), task.announcement.size());
    add_part(&header, sizeof header);
    add_part(payload, payload_bytes(header));
    task.sent_at = now;
    task.end_part = end_part_;
    bytes += payload_bytes(header);
    in_flight_ += header.bytes;
    waiting_ -= header.bytes;
  }
  reducer_counters_.bytes_sent += bytes;
}

bool WorkerLane::sent(size_t bytes) {
  io_thread_.check();
  if (bytes > 0) ++counters_.writes;
  for (; next_part_ < end_part_ && bytes >= parts_[next_part_].iov_len; ++next_part_)
    bytes -= parts_[next_part_].iov_len;
  while (sent_ < prepared_ && tasks_[sent_].end_part <= next_part_) ++sent_;
  if (next_part_ == end_part_) return true;
  iovec& part = parts_[next_part_];
  part = {static_cast<std::byte*>(part.iov_base) + bytes, part.iov_len - bytes};
  return false;
}

std::optional<proto::Failure> WorkerLane::received(size_t bytes, std::vector<Answer>& answers) {
  io_thread_.check();
  if (bytes > 0) ++counters_.reads;
  uint64_t payload_total = 0;
  std::optional<proto::Failure> failure;
  for (reader_.filled(bytes); reader_.state() == ReaderState::kReady; reader_.pop()) {
    failure = take_frame(answers);
    if (failure) break;
    if (reader_.header().form == Form::kResult) payload_total += payload_bytes(reader_.header());
  }
  reader_.give_back();
  if (failure) return failure;
  reducer_counters_.bytes_received += payload_total;

  if (2 * answered_ >= tasks_.size()) {
    tasks_.erase(tasks_.begin(), tasks_.begin() + static_cast<ptrdiff_t>(answered_));
    sent_ -= answered_;
    prepared_ -= answered_;
    answered_ = 0;
  }
  if (reader_.state() == ReaderState::kDamaged) return damage("a chunk came from it with a bad checksum");
  return reader_.state() == ReaderState::kMalformed ? std::optional(wrong_answer()) : std::nullopt;
}

std::optional<proto::Failure> WorkerLane::take_frame(std::vector<Answer>& answers) {
  const ChunkHeader& frame = reader_.header();
  const std::span payload(reader_.payload(), payload_bytes(frame));
  if (frame.form == Form::kDamage) {
    // The rank that sent the chunk starts a new view.
    if (frame.call.root != settings_.rank) return std::nullopt;
    return damage("a chunk reached it with a bad checksum");
  }
  if (fence_state_ != FenceState::kBack) {
    if (fence_state_ == FenceState::kSent && frame.form == Form::kFence && frame.chunk == epoch_) {
      fence_state_ = FenceState::kBack;
      set_draining(false);
    }
    return std::nullopt;
  }
  if (frame.form == Form::kPlan)
    return call_queue_.on_announcement(frame.chunk, payload) ? std::nullopt : std::optional(wrong_answer());
  if (answered_ == sent_) return wrong_answer();
  const QueuedTask& task = tasks_[answered_];
  if (frame.form == Form::kFault) {
    call_queue_.note_fault(task.header.chunk,
                           proto::explain_fault(payload, settings_.world_size, settings_.labels));
    return std::nullopt;
  }
  if (!is_answer_to(task, frame)) return wrong_answer();
  if (!task.replay) store_answer(task, frame, payload.data());
  answers.push_back({frame.chunk, task.sent_at});
  in_flight_ -= frame.bytes;
  ++answered_;
  return std::nullopt;
}

bool WorkerLane::is_answer_to(const ChunkTask& task, const ChunkHeader& answer) const {
  const Form expected = proto::receives(task.header.call, settings_.rank) ? Form::kResult : Form::kNone;
  return same_chunk(answer, task.header) && answer.form == expected;
}

// The chunk is kept only now that it is answered. When it was sent, its slot still held an older chunk that a
// slower rank might need.
void WorkerLane::store_answer(const ChunkTask& task, const ChunkHeader& answer, const std::byte* payload) {
  ReplayBuffer& kept = call_queue_.replay_buffer();
  const bool has_result = answer.form == Form::kResult;
  if (has_result) {
    unpack(answer, payload, task.output, task.count);
  } else if (task.header.form == Form::kInput && task.output != nullptr && task.output != task.input) {
    std::copy_n(task.input, task.header.bytes, task.output);
  }

  if (task.header.form != Form::kInput) {
    kept.borrow(task.header, nullptr, 0);
  } else if (task.may_borrow) {
    kept.borrow(has_result ? answer : task.header, has_result ? task.output : task.input, task.count);
  } else if (has_result) {
    kept.keep_packed(answer, payload);
  } else {
    kept.keep(task.header, task.input, task.count);
  }
}

}  // namespace allsum::client
