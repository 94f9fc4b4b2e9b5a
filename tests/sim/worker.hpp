#pragma once

#include "tests/sim/process.hpp"

namespace allsum::sim {

// A program that makes its calls on one communicator, and ends at its first error.
class SimWorker final : public SimProcess {
 public:
  struct Outcome {
    std::vector<uint64_t> digests;          // one for each call that returned
    std::optional<proto::Failure> failure;  // of the first that did not, or of joining
    Time closing_at = kNever;
    Time ended_at = kNever;      // by its error, if it had one
    size_t reducers_in_use = 0;  // at `closing_at`
  };

  using SimProcess::SimProcess;
  const Outcome& outcome() const { return outcome_; }

 private:
  void run_program() override;
  void close();

  Outcome outcome_;
};

}  // namespace allsum::sim
