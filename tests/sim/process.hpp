#pragma once

#include <deque>

#include "tests/sim/communicator.hpp"

namespace allsum::sim {

// A worker's process: a user's program and its communicators.
class SimProcess {
 public:
  SimProcess(Simulation& sim, size_t index)
      : sim_(sim),
        index_(index),
        spec_(sim.scenario.workers[index]),
        program_(sim.clock, sim.some_lag(),
                 [this] {
                   if (!is_over_) run_program();
                 }),
        current_(&open(spec_.settings)) {}
  virtual ~SimProcess() = default;

  void kill() {
    freeze(kNever);
    for (SimCommunicator& comm : comms_) comm.drop_sockets();
  }
  void freeze(Duration length) {
    if (is_over_) return;
    program_.freeze_until(sim_.clock.now + length);
    for (SimCommunicator& comm : comms_) comm.freeze_until(sim_.clock.now + length);
    is_over_ = length == kNever;
  }

  SimCommunicator& current() const { return *current_; }
  bool is_over() const { return is_over_; }
  bool is_recovering() const { return current_->is_recovering(); }
  bool is_closing() const { return current_->is_stopping() && !is_over_; }

  // Adds its counters to the coverage, and checks that no buffer was written after its call had returned.
  void finish() const {
    for (const SimCommunicator& comm : comms_) comm.add_to_coverage();
    for (size_t call = 0; call < returned_; ++call) {
      if (!buffers_[call].is_untouched())
        throw Violation(cat("a buffer was written after call ", call + 1, " returned"));
    }
  }

 protected:
  virtual void run_program() = 0;

  SimCommunicator& open(const client::CoreSettings& settings) {
    return comms_.emplace_back(sim_, index_, settings, program_);
  }
  size_t in_flight() const { return buffers_.size() - returned_; }

  // False while the pause before it lasts.
  bool post(const CallSpec& step) {
    if (!pause_ends_at_) pause_ends_at_ = sim_.clock.now + step.pause;
    if (sim_.clock.now < *pause_ends_at_) {
      program_.wake_at(*pause_ends_at_);
      return false;
    }
    pause_ends_at_.reset();
    const client::CoreSettings& settings = current_->settings();
    current_->post(step.call, buffers_.emplace_back(step, settings.rank, settings.world_size));
    return true;
  }

  // Checks the result of the oldest call, which has finished, and gives its digest.
  uint64_t collect() {
    Buffers& buffers = buffers_.at(returned_++);
    const uint64_t digest = buffers.check(sim_.scenario.drifts);
    buffers.scribble();
    sim_.trace("worker ", index_, ": call ", returned_, " returns");
    return digest;
  }

  // The calls in flight have failed, so their buffers are the program's again.
  void take_back_buffers() {
    while (returned_ < buffers_.size()) buffers_[returned_++].scribble();
    pause_ends_at_.reset();
  }

  Simulation& sim_;
  size_t index_;
  const WorkerSpec& spec_;
  Actor program_;
  std::deque<SimCommunicator> comms_;  // none is freed, since its actors stay with the clock
  SimCommunicator* current_;
  bool is_over_ = false;

 private:
  std::deque<Buffers> buffers_;
  size_t returned_ = 0;
  std::optional<Time> pause_ends_at_;
};

}  // namespace allsum::sim
