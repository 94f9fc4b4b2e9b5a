#include "tests/sim/run.hpp"

#include "tests/sim/arithmetic.hpp"
#include "tests/sim/reducer.hpp"
#include "tests/sim/worker.hpp"

namespace allsum::sim {
namespace {

using proto::Status;

// Well short of the timeout of a job that must survive.
constexpr Time kHang = 500s;
constexpr std::array kFaultNames = {"kill", "drain",  "freeze", "reset",      "partition",
                                    "kill", "freeze", "abort",  "new shares", "flipped bit"};

bool mentions(const proto::Failure& failure, std::string_view words) {
  return failure.text.find(words) != std::string::npos;
}

class Run {
 public:
  Run(const Plan& plan, Tally& tally, bool verbose) : plan_(plan), stage_(plan, tally, verbose) {
    arithmetic = {.drifts = plan.drifts};
    while (reducers_.size() < plan.pool_size()) {
      reducers_.push_back(std::make_unique<Reducer>(stage_, reducers_.size()));
    }
    for (const Role& role : plan.roles)
      workers_.push_back(std::make_unique<Worker>(stage_, workers_.size(), role));
    stage_.on_moment = [this](Moment moment) { arm(moment); };
    arm(Moment::kAtOnce);
  }
  // Closing a socket wakes the actor at its other end, so none may be open when the first actor goes.
  ~Run() {
    stage_.verbose = false;
    for (const auto& reducer : reducers_) reducer->kill(kNever);
  }

  Summary play() {
    for (const auto& worker : workers_) {
      while (!worker->outcome().is_over) {
        if (!stage_.clock.step(kHang)) throw Violation("hang: a worker never ended");
      }
    }
    for (size_t index = 0; index < workers_.size(); ++index) {
      workers_[index]->finish();
      compare_results(index);
      if (plan_.roles[index].is_judged) judge(index);
    }
    judge_warnings();
    return {struck_, stage_.network.connections()};
  }

 private:
  void arm(Moment moment) {
    if (armed_ || struck_ == plan_.faults.size() || plan_.faults[struck_].moment != moment) return;
    armed_ = true;
    const Fault& fault = plan_.faults[struck_];
    if (fault.fuse) return stage_.network.light(*fault.fuse, saboteur_);
    saboteur_.wake_at(strikes_at_ = stage_.clock.now + fault.delay);
  }

  void sabotage() {
    const Fault& fault = plan_.faults[struck_];
    if (strikes_at_ == kNever) {
      spark_ = stage_.network.take_spark();
      strikes_at_ = stage_.clock.now + fault.delay;
    }
    if (stage_.clock.now < strikes_at_) return saboteur_.wake_at(strikes_at_);
    note(fault);
    strike(fault);
    ++struck_;
    strikes_at_ = kNever;
    armed_ = false;
    arm(Moment::kAtOnce);
  }

  void note(const Fault& fault) {
    const auto is_closing = [](const auto& worker) {
      return worker->outcome().closing_at != kNever && !worker->outcome().is_over;
    };
    ++stage_.tally[kFaults];
    if (std::ranges::any_of(workers_, &Worker::is_recovering)) ++stage_.tally[kFaultsInRecovery];
    if (std::ranges::any_of(workers_, is_closing)) ++stage_.tally[kFaultsInClose];
    first_fault_at_ = std::min(first_fault_at_, stage_.clock.now);
    if (!stage_.verbose) return;
    const auto detail = [](const char* name, size_t value) {
      return value == kAny ? "" : cat(", ", name, " ", value);
    };
    const Connection* hit =
        fault.kind == Fault::kReset || fault.kind == Fault::kFlip ? spark_.connection.get() : nullptr;
    stage_.trace("FAULT: ", kFaultNames[fault.kind],
                 detail("worker", hit != nullptr ? hit->worker : fault.worker),
                 detail("reducer", hit != nullptr ? hit->reducer : fault.reducer),
                 detail("direction", hit != nullptr ? spark_.direction : fault.direction),
                 detail("layer", hit != nullptr ? hit->layer : fault.layer),
                 fault.length == kNever ? "" : ", for " + format_seconds(fault.length));
  }

  void strike(const Fault& fault) {
    switch (fault.kind) {
      case Fault::kKill:
        return reducers_[fault.reducer]->kill(fault.length);
      case Fault::kDrain:
        return reducers_[fault.reducer]->drain(fault.length);
      case Fault::kFreeze:
        return reducers_[fault.reducer]->freeze(fault.length);
      case Fault::kReset:
        return stage_.network.reset(*spark_.connection);
      case Fault::kFlip:
        return stage_.network.flip_a_bit(spark_);
      case Fault::kPartition:
        return partition(fault);
      case Fault::kKillWorker:
        return workers_[fault.worker]->kill();
      case Fault::kFreezeWorker:
        return workers_[fault.worker]->freeze(fault.length);
      case Fault::kAbort:
        return workers_[fault.worker]->abort();
      case Fault::kReshare:
        return workers_[0]->reshare();
    }
  }

  void partition(const Fault& fault) {
    for (size_t worker = 0; worker < workers_.size(); ++worker) {
      for (size_t reducer = 0; reducer < reducers_.size(); ++reducer) {
        if ((fault.worker == kAny || fault.worker == worker) &&
            (fault.reducer == kAny || fault.reducer == reducer)) {
          stage_.network.block(worker, reducer, fault.direction, fault.layer, fault.length);
        }
      }
    }
  }

  void compare_results(size_t index) const {
    const Expectation& expected = plan_.expected;
    const std::vector<uint64_t>& ours = workers_[index]->outcome().digests;
    if (ours.size() > expected.most_calls.value_or(kAny))
      throw Violation("a call returned that not all ranks made");
    for (size_t other = 0; other < workers_.size(); ++other) {
      const std::vector<uint64_t>& theirs = workers_[other]->outcome().digests;
      if (const auto [one, two] = std::ranges::mismatch(ours, theirs);
          one != ours.end() && two != theirs.end()) {
        throw Violation(cat("wrong result: the ranks got different bits in call ", one - ours.begin() + 1));
      }
      const bool binds =
          expected.returns >= (plan_.roles[other].is_judged ? Returns::kAlike : Returns::kAsOnCulprit);
      if (binds && plan_.roles[index].is_judged && ours.size() < theirs.size()) {
        throw Violation(
            cat("worker ", index, " failed call ", ours.size() + 1, ", whose sums were all made"));
      }
    }
  }

  void judge(size_t index) {
    const Expectation& expected = plan_.expected;
    const Worker::Outcome& outcome = workers_[index]->outcome();
    const auto blame = [index](const auto&... parts) { throw Violation(cat("worker ", index, parts...)); };
    if (struck_ > 0 && outcome.ended_at - first_fault_at_ > expected.within) {
      blame(" took ", format_seconds(outcome.ended_at - first_fault_at_), " to end");
    }
    if (outcome.longest_pause > expected.longest_pause)
      blame(" paused for ", format_seconds(outcome.longest_pause));
    if (!outcome.failure || is_beyond_the_promise()) return;
    if (expected.not_before > 0s && outcome.ended_at - first_fault_at_ < expected.not_before)
      blame(" gave up after only ", format_seconds(outcome.ended_at - first_fault_at_));
    const proto::Failure& failure = *outcome.failure;
    const auto is_said = [&](const std::string& words) { return mentions(failure, words); };
    if (failure.status != expected.status || !std::ranges::all_of(expected.words, is_said)) {
      blame(" failed with status ", static_cast<int>(failure.status), ": ", failure.text);
    }
    ++stage_.tally[kErrorsNamed];
  }

  void judge_warnings() const {
    size_t bad_checksums = 0;
    for (const auto& worker : workers_) {
      for (const std::string& line : worker->outcome().warnings) {
        bad_checksums += line.find("checksum; trying") != std::string::npos ? 1 : 0;
        if (plan_.expected.blames_no_reducer && line.find("is out of use") != std::string::npos)
          throw Violation("a sound reducer was blamed: " + line);
      }
    }
    if (bad_checksums > stage_.network.flips()) throw Violation("there were more warnings than flipped bits");
  }

  // The one way in which the protocol gives up a job that more patience would have saved.
  bool is_beyond_the_promise() const {
    return std::ranges::any_of(workers_, [this](const auto& worker) {
      const Worker::Outcome& outcome = worker->outcome();
      if (outcome.failure || plan_.expected.outlasts_closing) return false;
      // A closing rank stays for a bounded time only. That covers any one fault that leaves a reducer.
      return outcome.closing_at != kNever &&
             outcome.ended_at - outcome.closing_at >= plan_.settings().silence &&
             (struck_ > 1 || plan_.pool_size() == 1) && plan_.expected.status == Status::kOk;
    });
  }

  const Plan& plan_;
  Stage stage_;
  Actor saboteur_{stage_.clock, Duration::zero(), [this] { sabotage(); }};
  std::vector<std::unique_ptr<Reducer>> reducers_;
  std::vector<std::unique_ptr<Worker>> workers_;

  size_t struck_ = 0;
  bool armed_ = false;
  Time strikes_at_ = kNever;
  Time first_fault_at_ = kNever;
  Spark spark_;
};

}  // namespace

Summary run(const Plan& plan, Tally& tally, bool verbose) { return Run(plan, tally, verbose).play(); }

}  // namespace allsum::sim
