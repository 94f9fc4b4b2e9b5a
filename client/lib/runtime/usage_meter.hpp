#pragma once

#include <vector>

#include "client/lib/core/membership.hpp"
#include "client/lib/runtime/io_thread.hpp"

namespace allsum::client {

// Once a second, adds one communicator's calls to the process's observations, and sends these to its
// reducers. It belongs to the control thread.
class UsageMeter {
 public:
  UsageMeter(const CoreSettings& settings, CallQueue& call_queue, Membership& membership);

  void add_thread(const IoThread& thread) { threads_.push_back({&thread, thread.busy_time()}); }
  void tick(Time now);
  // Once the communicator has ended.
  void finish() { measure(); }

 private:
  struct Thread {
    const IoThread* thread;
    Duration busy;
  };
  struct Bytes {
    uint64_t sent = 0;
    uint64_t received = 0;
  };

  void measure();
  double take_cpu_load();

  const CoreSettings& settings_;
  CallQueue& call_queue_;
  Membership& membership_;
  std::string run_socket_ = config::kSettings.run_socket.text().value_or("");
  Time due_{};
  proto::Observations told_;
  Time told_at_{};
  uint64_t held_up_before_us_;  // this communicator was made
  // As at the last measurement.
  std::vector<Thread> threads_;
  std::vector<Bytes> bytes_;  // by slot
  Duration moving_ = CallMeter::moving_in_process();
};

}  // namespace allsum::client
