#pragma once

#include <atomic>
#include <cstdint>
#include <vector>

#include "common/base/time.hpp"

namespace allsum::client {

// A rank that keeps another waiting for longer than this is late. Shorter waits are a call's own.
inline constexpr Duration kLongestLeadIn = std::chrono::milliseconds(20);

// Where one rank's time in calls goes, for its reports to users. It belongs to the CallQueue.
class CallMeter {
 public:
  struct Chunk {
    uint32_t bytes = 0;       // of the user's buffer
    uint8_t ring_passes = 0;  // how often a ring would send them round
  };
  struct PerReducer {
    uint64_t chunks = 0;
    Duration waited{};  // their total time from being sent to being answered
  };
  struct Reading {
    uint64_t bytes = 0;
    uint64_t ring_passes_bytes = 0;
    Duration in_flight{};  // with a call of this communicator, and not waiting for a late rank
    // A moment counts in these for only one of the process's communicators, since they share a link.
    Duration moving{};
    Duration lead_in{};  // the part of `moving` before a call's first answer
    Duration late{};
    std::vector<PerReducer> reducers;  // by slot
  };

  // `call_end` is the chunk after the call's last.
  void on_answered(Chunk chunk, size_t reducer, uint64_t call_end, Time sent_at, Time now);
  // What has happened since the last one.
  Reading take();
  // The sum of all communicators' `moving` so far.
  static Duration moving_in_process() { return Duration(process_moving); }

 private:
  static constinit inline std::atomic<Time> last_answer_in_process{Time()};
  static constinit inline std::atomic<Duration::rep> process_moving = 0;

  Reading reading_;
  Time last_answer_{};
  uint64_t latest_call_end_ = 0;
};

}  // namespace allsum::client
