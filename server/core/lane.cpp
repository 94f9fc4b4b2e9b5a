#include "server/core/lane.hpp"

#include <algorithm>

#include "server/core/lane_stats.hpp"

namespace allsum::server {

const proto::ChunkHeader& ReducerLane::ResultSlot::header_for(size_t rank) const {
  return ends_lane(header) || proto::receives(header.call, rank) ? header : receipt;
}

ReducerLane::ReducerLane(const LaneShape& shape, TrafficCounters& traffic, LaneStats* stats)
    : traffic_(traffic),
      stats_(stats),
      combiner_(shape.world_size),
      outputs_(shape.world_size),
      incomplete_(shape.world_size),
      listeners_(shape.world_size) {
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
  const bool was_incomplete = inputs_[rank].is_incomplete();
  inputs_[rank].filled(bytes);
  if (!was_incomplete || inputs_[rank].is_incomplete()) return;
  --incomplete_;
  if (stats_ != nullptr) stats_->delivered(rank, incomplete_);
}

bool ReducerLane::advance() {
  thread_.check();
  const uint64_t before = produced_;
  uint64_t received_bytes = 0;
  uint64_t sent_bytes = 0;
  while (incomplete_ == 0 && !faulted_ && result(produced_).unsent_to == 0) {
    ResultSlot& next = result(produced_++);
    next.header = next.receipt = combiner_.combine(inputs_, next.payload);
    next.receipt.form = proto::Form::kNone;
    next.receipt.blocks = 0;
    seal(next.header, next.payload);
    seal(next.receipt, nullptr);
    next.unsent_to = listeners_;
    faulted_ = ends_lane(next.header);
    if (faulted_) break;
    if (stats_ != nullptr) stats_->summed(inputs_, next.header, next.payload);
    for (size_t rank = 0; rank < inputs_.size(); ++rank) {
      received_bytes += payload_bytes(inputs_[rank].header());
      sent_bytes += payload_bytes(next.header_for(rank));
      inputs_[rank].pop();
      if (inputs_[rank].is_incomplete()) ++incomplete_;
    }
  }
  if (produced_ == before) return false;
  if (stats_ != nullptr) stats_->advanced(incomplete_);
  traffic_.received_bytes.fetch_add(received_bytes, std::memory_order_relaxed);
  traffic_.sent_bytes.fetch_add(sent_bytes, std::memory_order_relaxed);
  traffic_.chunks.fetch_add(produced_ - before, std::memory_order_relaxed);
  return true;
}

std::span<iovec> ReducerLane::outgoing(size_t rank, std::span<iovec> parts) {
  size_t used = 0;
  size_t skip = outputs_[rank].offset;
  const auto add = [&](const void* data, size_t size) {
    if (size > skip) parts[used++] = {static_cast<std::byte*>(const_cast<void*>(data)) + skip, size - skip};
    skip -= std::min(skip, size);
  };
  for (uint64_t number = outputs_[rank].next; number < produced_ && used + 2 <= parts.size(); ++number) {
    const proto::ChunkHeader& header = result(number).header_for(rank);
    add(&header, sizeof header);
    add(result(number).payload, payload_bytes(header));
  }
  return parts.first(used);
}

void ReducerLane::sent(size_t rank, size_t bytes) {
  thread_.check();
  Output& output = outputs_[rank];
  for (output.offset += bytes; output.next < produced_; ++output.next) {
    const size_t frame = proto::kHeaderBytes + payload_bytes(result(output.next).header_for(rank));
    if (output.offset < frame) break;
    output.offset -= frame;
    --result(output.next).unsent_to;
  }
}

void ReducerLane::drop(size_t rank) {
  Output& output = outputs_[rank];
  if (output.next == kDropped) return;
  for (; output.next < produced_; ++output.next) --result(output.next).unsent_to;
  output.next = kDropped;
  --listeners_;
}

}  // namespace allsum::server
