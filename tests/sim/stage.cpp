#include "tests/sim/stage.hpp"

namespace allsum::sim {
namespace {

// Well short of the timeout of a job that must survive.
constexpr Time kHang = 500s;
constexpr std::array kFaultNames = {"kill",   "drain", "freeze",      "reset",  "partition",  "kill",
                                    "freeze", "abort", "new weights", "growth", "flipped bit"};

// The latest change to a sum, in a run whose arithmetic drifts.
std::optional<uint8_t> drift;

}  // namespace

Stage::Stage(const Scenario& scenario, Coverage& coverage, bool verbose)
    : scenario_(scenario), sim_(scenario, coverage, verbose) {
  drift = scenario.drifts ? std::optional<uint8_t>(0) : std::nullopt;
  while (reducers_.size() < scenario.pool_size()) {
    reducers_.push_back(std::make_unique<SimReducer>(sim_, reducers_.size()));
  }
  for (size_t reducer = 0; reducer < scenario.starts_at.size(); ++reducer) {
    if (scenario.starts_at[reducer] > 0s) reducers_[reducer]->kill(scenario.starts_at[reducer]);
  }
  sim_.is_up = [this](size_t reducer) { return reducers_[reducer]->is_up(); };
  sim_.network.lose_packets(scenario.loss_odds);
  sim_.on_moment = [this](Moment moment) { arm(moment); };
}

// Closing a socket wakes the actor at its other end, so none may be open when the first actor goes.
Stage::~Stage() {
  sim_.verbose = false;
  for (const auto& reducer : reducers_) reducer->kill(kNever);
}

Summary Stage::play() {
  arm(Moment::kAtOnce);
  for (const auto& worker : workers_) {
    while (!worker->is_over()) {
      if (!sim_.clock.step(kHang))
        throw Violation(cat("hang: worker ", &worker - workers_.data(), " never ended"));
    }
  }
  for (const auto& worker : workers_) worker->finish();
  sim_.coverage[path("packets lost")] += sim_.network.losses();
  return {injected_, sim_.network.connections()};
}

void Stage::arm(Moment moment) {
  if (armed_ || injected_ == scenario_.faults.size() || scenario_.faults[injected_].moment != moment) return;
  armed_ = true;
  const Fault& fault = scenario_.faults[injected_];
  if (fault.trigger) return sim_.network.set_trigger(*fault.trigger, injector_);
  injector_.wake_at(injects_at_ = sim_.clock.now + fault.delay);
}

void Stage::inject_when_due() {
  const Fault& fault = scenario_.faults[injected_];
  if (injects_at_ == kNever) {
    fired_at_ = sim_.network.take_trigger_point();
    injects_at_ = sim_.clock.now + fault.delay;
  }
  if (sim_.clock.now < injects_at_) return injector_.wake_at(injects_at_);
  note(fault);
  inject(fault);
  ++injected_;
  injects_at_ = kNever;
  armed_ = false;
  arm(Moment::kAtOnce);
}

void Stage::note(const Fault& fault) {
  ++sim_.coverage[path("faults")];
  if (std::ranges::any_of(workers_, &SimProcess::is_recovering))
    ++sim_.coverage[path("faults during a recovery")];
  if (std::ranges::any_of(workers_, &SimProcess::is_closing)) ++sim_.coverage[path("faults during a close")];
  first_fault_at_ = std::min(first_fault_at_, sim_.clock.now);
  if (!sim_.verbose) return;
  const auto detail = [](const char* name, size_t value) {
    return value == kAny ? "" : cat(", ", name, " ", value);
  };
  const Connection* hit =
      fault.kind == Fault::kReset || fault.kind == Fault::kFlip ? fired_at_.connection.get() : nullptr;
  sim_.trace("FAULT: ", kFaultNames[fault.kind],
             detail("worker", hit != nullptr ? hit->worker : fault.worker),
             detail("reducer", hit != nullptr ? hit->reducer : fault.reducer),
             detail("direction", hit != nullptr ? fired_at_.direction : fault.direction),
             detail("layer", hit != nullptr ? hit->layer : fault.layer),
             fault.length == kNever ? "" : ", for " + format_seconds(fault.length));
}

void Stage::inject(const Fault& fault) {
  switch (fault.kind) {
    case Fault::kKill:
      return reducers_[fault.reducer]->kill(fault.length);
    case Fault::kDrain:
      return reducers_[fault.reducer]->drain(fault.length);
    case Fault::kFreeze:
      return reducers_[fault.reducer]->freeze(fault.length);
    case Fault::kReset:
      return sim_.network.reset(*fired_at_.connection);
    case Fault::kFlip:
      return sim_.network.flip_a_bit(fired_at_);
    case Fault::kPartition:
      return partition(fault);
    case Fault::kKillWorker:
      return workers_[fault.worker]->kill();
    case Fault::kFreezeWorker:
      return workers_[fault.worker]->freeze(fault.length);
    case Fault::kAbort:
      return workers_[fault.worker]->current().abort();
    case Fault::kChangeWeights:
      return workers_[0]->current().change_weights();
    case Fault::kGrow:
      return workers_[0]->current().grow();
  }
}

void Stage::partition(const Fault& fault) {
  for (size_t worker = 0; worker < workers_.size(); ++worker) {
    for (size_t reducer = 0; reducer < reducers_.size(); ++reducer) {
      if ((fault.worker == kAny || fault.worker == worker) &&
          (fault.reducer == kAny || fault.reducer == reducer)) {
        sim_.network.block(worker, reducer, fault.direction, fault.layer, fault.length);
      }
    }
  }
}

// The simulator is linked so that the reducers' calls of reduce::fold come here first.
using Fold = void(proto::WireFormat, proto::Op, std::span<const std::byte* const>, std::byte*, size_t);
Fold real_fold asm("__real_" FOLD_SYMBOL);
Fold drifting_fold asm("__wrap_" FOLD_SYMBOL);

void drifting_fold(proto::WireFormat format, proto::Op op, std::span<const std::byte* const> inputs,
                   std::byte* out, size_t bytes) {
  real_fold(format, op, inputs, out, bytes);
  if (!drift || format.dtype == proto::Dtype::kUint64) return;  // that is the type of ballots
  const std::byte change{++*drift};
  for (size_t at = 0; at < bytes; at += format.group_bytes()) out[at] ^= change;
}

}  // namespace allsum::sim
