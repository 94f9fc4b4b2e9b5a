#include "server/core/lane_stats.hpp"

#include <algorithm>
#include <utility>

#include "common/reduce/wire_codec.hpp"

namespace allsum::server {
namespace {

using proto::ChunkReader;

// Shorter waits say more about the order in which this thread reads its sockets than about the ranks.
constexpr std::chrono::milliseconds kLeastWait(1);

bool has_non_finite(const proto::ChunkHeader& header, const std::byte* payload) {
  return reduce::has_non_finite(header.call.format(), payload, payload_bytes(header));
}

}  // namespace

proto::Ranks incomplete_ranks(std::span<const ChunkReader> parts) {
  return proto::ranks_where(parts.size(), [parts](size_t rank) { return parts[rank].is_incomplete(); });
}

LaneStats::LaneStats(std::shared_ptr<JobStats> job_stats, std::atomic<uint64_t>& calls, Time (*clock)())
    : job_stats_(std::move(job_stats)), calls_(calls), clock_(clock), world_size_(job_stats_->world_size()) {}

// A wait runs from when half the ranks are here, so that one early rank does not make another look late.
void LaneStats::delivered(size_t rank, size_t missing) {
  if (missing > 0) return start_clocks(missing);
  if (!half_arrived_) return;
  if (const Time now = clock_(); now - *half_arrived_ >= kLeastWait)
    job_stats_->note_wait(rank, *half_arrived_, now);
}

void LaneStats::advanced(size_t missing) {
  first_arrived_ = half_arrived_ = std::nullopt;
  if (missing > 0 && missing < world_size_) start_clocks(missing);
}

void LaneStats::start_clocks(size_t missing) {
  if (!half_arrived_ && 2 * missing <= world_size_) half_arrived_ = clock_();
  if (!first_arrived_) first_arrived_ = half_arrived_ ? *half_arrived_ : clock_();
}

void LaneStats::summed(std::span<const ChunkReader> parts, const proto::ChunkHeader& result,
                       const std::byte* payload) {
  thread_.check();
  const proto::Call& call = result.call;
  if (first_call_ == 0) first_call_ = call.number;
  last_call_ = std::max(last_call_, call.number);
  result_bytes_ += result.bytes;
  if (!reduces(call.kind) || !has_non_finite(result, payload)) return;

  proto::NonFiniteEvent event{call.number, {}, wall_clock_us()};
  for (size_t rank = 0; rank < parts.size(); ++rank) {
    const ChunkReader& part = parts[rank];
    // A sum that is replayed after a failover no longer shows whose values went into it.
    if (part.header().form != proto::Form::kInput) return;
    if (has_non_finite(part.header(), part.payload())) event.ranks.push_back(static_cast<uint16_t>(rank));
  }
  job_stats_->note_non_finite(event);
}

void LaneStats::publish() {
  thread_.check();
  if (first_call_ != 0)
    calls_ += job_stats_->note_progress(first_call_, last_call_, std::exchange(result_bytes_, 0));
}

std::optional<OpenChunk> LaneStats::open_chunk(std::span<const ChunkReader> parts) const {
  const auto ready = std::ranges::find(parts, ChunkReader::State::kReady, &ChunkReader::state);
  // Only a chunk's header has a call that was validated.
  if (!first_arrived_ || ready == parts.end() || !is_chunk(ready->header())) return std::nullopt;
  OpenChunk chunk{job_stats_, ready->header(), clock_() - *first_arrived_, incomplete_ranks(parts)};
  if (chunk.awaited.empty()) return std::nullopt;
  return chunk;
}

}  // namespace allsum::server
