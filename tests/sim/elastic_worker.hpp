#pragma once

#include "tests/sim/lineage.hpp"
#include "tests/sim/process.hpp"

namespace allsum::sim {

// A program that goes through its steps whoever goes or comes: it regroups at fixed points, and after a loss
// shrinks and takes up from the last call that all hold. It drives Regrouping and Joining as
// client/lib/generations.cpp does.
class ElasticWorker final : public SimProcess, client::NextGeneration {
 public:
  ElasticWorker(Simulation& sim, size_t index, Lineage& lineage);

  // Why it has not come to its end, unless it was killed.
  const std::optional<proto::Failure>& failure() const { return failure_; }
  // False for a joiner that was not taken in, and for a rank whose creation failed.
  bool has_taken_part() const { return is_member_ && current().membership().has_started(); }
  // Between two results, less the program's own pause.
  Duration longest_pause() const { return longest_pause_; }

 private:
  void run_program() override;
  void run_steps();
  void collect_calls();
  void begin_change(client::Ballot::Wish wish);
  void run_change();
  void run_joiner();
  void enter(size_t first_step);
  void end(std::optional<proto::Failure> failure);

  void form(const client::Seat& seat) override;
  proto::Failure outcome() override;
  client::Council& council() override { return next_->council(); }
  void abandon(bool goes_on) override;

  Lineage& lineage_;
  SimCommunicator* next_ = nullptr;
  std::optional<client::Regrouping> regrouping_;
  std::optional<client::Joining> joining_;
  bool is_member_ = !spec_.settings.is_joiner;
  bool is_ending_ = false;
  size_t first_step_ = 0;  // of this generation
  size_t step_ = 0;        // the first that has not returned
  size_t next_point_ = 0;
  std::optional<Time> returned_at_;
  Duration longest_pause_{};
  std::optional<proto::Failure> failure_;
};

}  // namespace allsum::sim
