#include "server/core/lane.hpp"

#include <algorithm>
#include <utility>

#include "server/core/lane_stats.hpp"

namespace allsum::server {

const proto::ChunkHeader& ReducerLane::ResultSlot::header_for(size_t rank) const {
  return !is_chunk(header) || proto::receives(header.call, rank) ? header : receipt;
}

ReducerLane::ReducerLane(const LaneShape& shape, TrafficCounters& traffic, LaneStats* stats)
    : traffic_(traffic),
      stats_(shape.departed.empty() ? stats : nullptr),
      present_(complement_of(shape.departed, shape.world_size)),
      ranks_(shape.world_size),
      missing_(present_.size()),
      listeners_(present_.size()) {
  for (const uint16_t rank : shape.departed) ranks_[rank] = {.has_departed = true, .next = kDropped};
  inputs_.reserve(shape.world_size);
  for (size_t rank = 0; rank < shape.world_size; ++rank) {
    inputs_.emplace_back(shape.world_size, shape.chunk_bytes, shape.buffer_bytes);
  }
  const size_t frame = proto::ChunkReader::largest_frame(shape.chunk_bytes);
  const size_t payload = frame - proto::kHeaderBytes;
  results_.resize(std::max<size_t>(1, shape.buffer_bytes / frame));
  payloads_ = std::make_unique_for_overwrite<std::byte[]>(results_.size() * payload);
  for (size_t i = 0; i < results_.size(); ++i) results_[i].payload = &payloads_[i * payload];
}

void ReducerLane::received(size_t rank, size_t bytes) {
  thread_.check();
  inputs_[rank].filled(bytes);
  if (ranks_[rank].is_ready) return;
  look_at(rank);
  if (stats_ != nullptr && ranks_[rank].is_ready) stats_->delivered(rank, missing_);
}

// Takes fences and stale frames off the front of the rank's input, and finds out whether it is ready.
void ReducerLane::look_at(size_t rank) {  // NOLINT(misc-no-recursion): once for each new epoch
  using State = proto::ChunkReader::State;
  proto::ChunkReader& input = inputs_[rank];
  RankState& state = ranks_[rank];
  const auto is_fence = [&] { return input.header().form == proto::Form::kFence; };
  for (; input.state() == State::kReady; input.pop()) {
    if (is_fence() ? state.echo.has_value() : state.epoch > epoch_ || (state.epoch == epoch_ && !faulted_))
      break;
    has_skipped_ = true;
    if (!is_fence()) continue;
    state.epoch = input.header().chunk;
    state.echo = input.header();
    state.echo_at = produced_;
  }
  has_damage_ = has_damage_ || input.state() == State::kDamaged;
  const bool is_ready = !input.is_incomplete() && (input.state() != State::kReady || !is_fence());
  if (std::exchange(state.is_ready, is_ready) != is_ready) is_ready ? --missing_ : ++missing_;
  if (state.epoch <= epoch_) return;

  epoch_ = state.epoch;
  faulted_ = false;
  for (size_t each = 0; each < ranks_.size(); ++each) look_at(each);
  if (stats_ != nullptr) stats_->advanced(missing_);
}

bool ReducerLane::advance() {
  thread_.check();
  const uint64_t before = produced_;
  // Damage is told at once, since the other ranks may have nothing to send.
  while ((missing_ == 0 || has_damage_) && !faulted_ && result(produced_).unsent_to == 0)
    produce(result(produced_++));
  if (produced_ == before) return std::exchange(has_skipped_, false);
  if (stats_ != nullptr) stats_->advanced(missing_);
  traffic_.received_bytes.fetch_add(std::exchange(received_bytes_, 0), std::memory_order_relaxed);
  traffic_.sent_bytes.fetch_add(std::exchange(sent_bytes_, 0), std::memory_order_relaxed);
  traffic_.chunks.fetch_add(std::exchange(chunks_, 0), std::memory_order_relaxed);
  return true;
}

void ReducerLane::produce(ResultSlot& slot) {
  slot.unsent_to = listeners_;
  // A plan is passed on only when all ranks are ready, so that none of them is still in the view before.
  if (proto::ChunkReader& first = inputs_[0]; !has_damage_ &&
                                              first.state() == proto::ChunkReader::State::kReady &&
                                              first.header().form == proto::Form::kPlan) {
    slot.header = first.header();
    std::copy_n(first.payload(), slot.header.bytes, slot.payload);
    first.pop();
    return look_at(0);
  }

  slot.header = slot.receipt = combiner_.combine(inputs_, slot.payload);
  slot.receipt.form = proto::Form::kNone;
  slot.receipt.blocks = 0;
  seal(slot.header, slot.payload);
  seal(slot.receipt, nullptr);
  faulted_ = !is_chunk(slot.header);
  if (!faulted_) {
    ++chunks_;
    if (stats_ != nullptr) stats_->summed(inputs_, slot.header, slot.payload);
    for (const uint16_t rank : present_) {
      received_bytes_ += payload_bytes(inputs_[rank].header());
      sent_bytes_ += payload_bytes(slot.header_for(rank));
      inputs_[rank].pop();
    }
  }
  for (size_t rank = 0; rank < inputs_.size(); ++rank) look_at(rank);
}

std::span<iovec> ReducerLane::outgoing(size_t rank, std::span<iovec> parts) {
  const RankState& state = ranks_[rank];
  size_t used = 0;
  size_t skip = state.offset;
  const auto add = [&](const void* data, size_t size) {
    if (size > skip) parts[used++] = {static_cast<std::byte*>(const_cast<void*>(data)) + skip, size - skip};
    skip -= std::min(skip, size);
  };
  if (state.echo && state.next == state.echo_at) add(&*state.echo, proto::kHeaderBytes);
  for (uint64_t number = state.next; number < sendable(state) && used + 2 <= parts.size(); ++number) {
    const proto::ChunkHeader& header = result(number).header_for(rank);
    add(&header, sizeof header);
    add(result(number).payload, payload_bytes(header));
  }
  return parts.first(used);
}

void ReducerLane::sent(size_t rank, size_t bytes) {
  thread_.check();
  RankState& state = ranks_[rank];
  for (state.offset += bytes; state.next < sendable(state); ++state.next) {
    const size_t frame = proto::kHeaderBytes + payload_bytes(result(state.next).header_for(rank));
    if (state.offset < frame) return;
    state.offset -= frame;
    --result(state.next).unsent_to;
  }
  if (!state.echo || state.offset < proto::kHeaderBytes) return;
  state.offset = 0;
  state.echo.reset();
  look_at(rank);
}

void ReducerLane::drop(size_t rank) {
  RankState& state = ranks_[rank];
  if (state.next == kDropped) return;
  for (; state.next < produced_; ++state.next) --result(state.next).unsent_to;
  state.next = kDropped;
  --listeners_;
}

}  // namespace allsum::server
