#include "client/lib/core/lane.hpp"

#include <algorithm>

#include "client/lib/core/payload.hpp"
#include "proto/disagreement.hpp"

namespace allsum::client {
namespace {

using proto::ChunkHeader;
using proto::Form;
using ReaderState = proto::ChunkReader::State;

// Large enough for a system call to be worth its cost, and small enough to stay in cache.
constexpr size_t kBufferBytes = 256 << 10;

proto::Failure wrong_answer() { return {proto::Status::kPoolLost, "it answered with the wrong chunk"}; }
proto::Failure damage(const char* text) { return {proto::Status::kPoolLost, text, true}; }

}  // namespace

WorkerLane::WorkerLane(const CoreSettings& settings, CallQueue& call_queue, CommCounters& counters,
                       size_t reducer)
    : settings_(settings),
      call_queue_(call_queue),
      counters_(counters),
      reducer_(reducer),
      scratch_bytes_(std::max(settings.chunk_bytes, std::min(kBufferBytes, kBatch * settings.chunk_bytes))),
      scratch_(std::make_unique_for_overwrite<std::byte[]>(scratch_bytes_)),
      reader_(settings.world_size, settings.chunk_bytes, scratch_bytes_) {}

WorkerLane::~WorkerLane() {
  if (reader_.holds_part_of_a_frame()) ++counters_.partial_chunks_dropped;
}

std::span<const iovec> WorkerLane::outgoing() {
  io_thread_.check();
  if (next_part_ == end_part_) prepare_batch();
  return std::span(parts_).subspan(next_part_, end_part_ - next_part_);
}

void WorkerLane::prepare_batch() {
  const size_t most = std::min(kBatch, tasks_.size() - sent_);
  size_t count = 0;
  scratch_used_ = 0;
  uint64_t bytes = 0;
  for (; count < most && scratch_used_ + settings_.chunk_bytes <= scratch_bytes_; ++count) {
    const ChunkTask& task = tasks_[sent_ + count];
    ChunkHeader& header = call_queue_.replay_buffer().sent_header(task.header.chunk) = task.header;
    const std::byte* payload = task.input;
    if (task.replay) {
      ++counters_.chunks_replayed;
    } else if (header.form == Form::kInput) {
      payload = pack(header, task.input, &scratch_[scratch_used_], settings_.skips_zeros);
      if (payload != task.input) scratch_used_ += payload_bytes(header);
      if (payload_bytes(header) < header.bytes)
        counters_.zero_bytes_skipped += header.bytes - payload_bytes(header);
    }
    seal(header, payload);
    parts_[2 * count] = {&header, sizeof header};
    parts_[2 * count + 1] = {const_cast<std::byte*>(payload), payload_bytes(header)};
    bytes += payload_bytes(header);
  }
  next_part_ = 0;
  end_part_ = 2 * count;
  counters_.reducers[reducer_].bytes_sent += bytes;
}

bool WorkerLane::sent(size_t bytes) {
  io_thread_.check();
  for (; next_part_ < end_part_; ++next_part_) {
    iovec& part = parts_[next_part_];
    if (bytes < part.iov_len) {
      part = {static_cast<std::byte*>(part.iov_base) + bytes, part.iov_len - bytes};
      return false;
    }
    bytes -= part.iov_len;
    sent_ += next_part_ % 2;
  }
  return true;
}

std::optional<proto::Failure> WorkerLane::received(size_t bytes, std::vector<uint64_t>& answered) {
  io_thread_.check();
  if (bytes > 0) ++counters_.reads;
  uint64_t payload_total = 0;
  for (reader_.filled(bytes); reader_.state() == ReaderState::kReady; reader_.pop()) {
    const ChunkHeader& answer = reader_.header();
    if (answer.form == Form::kDamage) {
      if (answer.call.root == settings_.rank) return damage("a chunk reached it with a bad checksum");
      continue;  // the rank that sent it starts a new view
    }
    if (answered_ == sent_) return wrong_answer();
    const ChunkTask& task = tasks_[answered_];
    if (answer.form == Form::kFault) {
      call_queue_.note_fault(task.header.chunk, proto::explain_fault({reader_.payload(), answer.bytes},
                                                                     settings_.world_size, settings_.labels));
      continue;
    }
    if (!is_answer_to(task, answer)) return wrong_answer();
    if (!task.replay) store_answer(task, answer, reader_.payload());
    answered.push_back(answer.chunk);
    payload_total += payload_bytes(answer);
    ++answered_;
  }
  counters_.reducers[reducer_].bytes_received += payload_total;

  if (2 * answered_ >= tasks_.size()) {
    tasks_.erase(tasks_.begin(), tasks_.begin() + static_cast<ptrdiff_t>(answered_));
    sent_ -= answered_;
    answered_ = 0;
  }
  if (reader_.state() == ReaderState::kDamaged) return damage("a chunk came from it with a bad checksum");
  return reader_.state() == ReaderState::kMalformed ? std::optional(wrong_answer()) : std::nullopt;
}

bool WorkerLane::is_answer_to(const ChunkTask& task, const ChunkHeader& answer) const {
  const Form expected = proto::receives(task.header.call, settings_.rank) ? Form::kResult : Form::kNone;
  return same_chunk(answer, task.header) && answer.form == expected;
}

void WorkerLane::store_answer(const ChunkTask& task, const ChunkHeader& answer, const std::byte* payload) {
  ChunkHeader& kept = call_queue_.replay_buffer().header(answer.chunk) = task.header;
  std::byte* kept_payload = call_queue_.replay_buffer().payload(answer.chunk);
  const bool contributed = task.header.form == Form::kInput;

  if (answer.form == Form::kResult) {
    unpack(answer, payload, task.output);
    if (!contributed) return;
    kept = answer;
    std::copy_n(payload, payload_bytes(answer), kept_payload);
  } else if (contributed) {
    // The input is copied only now that it is answered. When it was sent, the slot still held an older chunk
    // that a slower rank might need.
    if (pack(kept, task.input, kept_payload, settings_.skips_zeros) != kept_payload)
      std::copy_n(task.input, kept.bytes, kept_payload);
    if (task.output != nullptr && task.output != task.input) std::copy_n(task.input, kept.bytes, task.output);
  }
}

}  // namespace allsum::client
