#pragma once

#include <atomic>
#include <cstdint>
#include <deque>
#include <mutex>
#include <set>
#include <string>
#include <utility>
#include <vector>

namespace allsum::client {

// What allsum_counters reports. Any thread may use it.
class CommCounters {
 public:
  struct PerReducer {
    std::atomic<uint64_t> bytes_sent = 0;
    std::atomic<uint64_t> bytes_received = 0;
    std::atomic<bool> in_use = false;
    std::atomic<int> draining_lanes = 0;  // see WorkerLane::fence
  };
  // A reducer as users see it. The name lasts as long as these counters.
  struct Listed {
    const char* name;
    uint64_t id;
    const PerReducer* counters;
  };

  // The reference stays valid.
  PerReducer& of_slot(size_t slot) {
    const std::lock_guard lock(mutex_);
    while (slots_.size() <= slot) slots_.emplace_back();
    return slots_[slot];
  }
  // Over all slots, listed or not.
  uint64_t total(std::atomic<uint64_t> PerReducer::* bytes) const {
    const std::lock_guard lock(mutex_);
    uint64_t sum = 0;
    for (const PerReducer& slot : slots_) sum += slot.*bytes;
    return sum;
  }
  // The names are copied.
  void set_listing(std::vector<Listed> listing) {
    const std::lock_guard lock(mutex_);
    for (Listed& listed : listing) listed.name = names_.insert(listed.name).first->c_str();
    listing_ = std::move(listing);
  }
  std::vector<Listed> listing() const {
    const std::lock_guard lock(mutex_);
    return listing_;
  }

  std::atomic<uint64_t> zero_bytes_skipped = 0;
  std::atomic<uint64_t> failovers = 0;
  std::atomic<uint64_t> rejoins = 0;
  std::atomic<uint64_t> chunks_replayed = 0;
  std::atomic<uint64_t> partial_chunks_dropped = 0;
  std::atomic<uint64_t> zero_copy_sends = 0;
  // Reads that returned bytes. On a very slow link this shows progress between one chunk and the next.
  std::atomic<uint64_t> reads = 0;
  std::atomic<uint64_t> writes = 0;

 private:
  mutable std::mutex mutex_;
  std::deque<PerReducer> slots_;
  std::vector<Listed> listing_;
  std::set<std::string> names_;
};

}  // namespace allsum::client
