#include "client/lib/core/call_meter.hpp"

#include <algorithm>
#include <utility>

namespace allsum::client {

void CallMeter::on_answered(Chunk chunk, size_t reducer, uint64_t call_end, Time sent_at, Time now) {
  reading_.bytes += chunk.bytes;
  reading_.ring_passes_bytes += uint64_t{chunk.bytes} * chunk.ring_passes;
  if (reducer >= reading_.reducers.size()) reading_.reducers.resize(reducer + 1);
  ++reading_.reducers[reducer].chunks;
  reading_.reducers[reducer].waited += now - sent_at;

  const bool is_first = call_end > latest_call_end_;
  if (is_first) latest_call_end_ = call_end;
  if (now <= last_answer_) return;  // the batch's time has been counted
  const auto since = [&](Time last) { return std::max(now - std::max(sent_at, last), Duration()); };
  const auto unless_late = [&](Duration gap) { return is_first ? std::min(gap, kLongestLeadIn) : gap; };
  reading_.in_flight += unless_late(since(std::exchange(last_answer_, now)));
  const Duration gap = since(last_answer_in_process.exchange(now, std::memory_order_relaxed));
  reading_.moving += unless_late(gap);
  process_moving.fetch_add(unless_late(gap).count(), std::memory_order_relaxed);
  reading_.late += gap - unless_late(gap);
  if (is_first) reading_.lead_in += unless_late(gap);
}

CallMeter::Reading CallMeter::take() { return std::exchange(reading_, {}); }

}  // namespace allsum::client
