#pragma once

#include "tests/sim/process.hpp"
#include "tests/sim/reducer.hpp"

namespace allsum::sim {

struct Summary {
  size_t faults = 0;  // that struck
  size_t connections = 0;
};

// A run's machines, and the faults that strike them.
class Stage {
 public:
  Stage(const Scenario& scenario, Coverage& coverage, bool verbose);
  ~Stage();

  Simulation& sim() { return sim_; }
  // The process of the scenario's next worker.
  template <class Worker>
  Worker& add(auto&... arguments) {
    return static_cast<Worker&>(
        *workers_.emplace_back(std::make_unique<Worker>(sim_, workers_.size(), arguments...)));
  }
  // Until every worker has ended.
  Summary play();
  Time first_fault_at() const { return first_fault_at_; }

 private:
  void arm(Moment moment);
  void inject_when_due();
  void note(const Fault& fault);
  void inject(const Fault& fault);
  void partition(const Fault& fault);

  const Scenario& scenario_;
  Simulation sim_;
  Actor injector_{sim_.clock, Duration::zero(), [this] { inject_when_due(); }};
  std::vector<std::unique_ptr<SimReducer>> reducers_;
  std::vector<std::unique_ptr<SimProcess>> workers_;

  size_t injected_ = 0;
  bool armed_ = false;
  Time injects_at_ = kNever;
  Time first_fault_at_ = kNever;
  TriggerPoint fired_at_;
};

}  // namespace allsum::sim
