#pragma once

#include <algorithm>
#include <utility>

#include "server/runtime/snapshot.hpp"

namespace allsum::server {

// What a byte has lately cost the lanes' threads. From this a worker can tell whether they set its pace.
class CpuCost {
 public:
  uint32_t ns_per_mib() const { return ns_per_mib_; }

  void tick(LaneThreads threads, Time now) {
    if (now < due_) return;
    due_ = now + std::chrono::milliseconds(500);
    uint64_t bytes = 0;
    for (const auto& thread : threads)
      bytes += thread->traffic().received_bytes + thread->traffic().sent_bytes;
    const uint64_t mib = (bytes - bytes_) >> 20;
    if (mib == 0) return;
    Duration busy{};
    for (const auto& thread : threads) {
      const auto [running, waiting] = thread->times().read();
      busy += running + waiting;
    }
    bytes_ = bytes;
    const int64_t cost = (busy - std::exchange(busy_, busy)).count() / static_cast<int64_t>(mib);
    ns_per_mib_ = static_cast<uint32_t>(std::clamp<int64_t>(cost, 0, UINT32_MAX));
  }

 private:
  Time due_{};
  uint64_t bytes_ = 0;  // these two as at the last measurement
  Duration busy_{};
  uint32_t ns_per_mib_ = 0;
};

}  // namespace allsum::server
