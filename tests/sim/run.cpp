#include "tests/sim/run.hpp"

#include "common/reduce/reduce.hpp"
#include "tests/sim/reducer.hpp"
#include "tests/sim/worker.hpp"

namespace allsum::sim {
namespace {

using proto::Status;

// Well short of the timeout of a job that must survive.
constexpr Time kHang = 500s;
constexpr std::array kFaultNames = {"kill",   "drain", "freeze",      "reset",  "partition",  "kill",
                                    "freeze", "abort", "new weights", "growth", "flipped bit"};

// The latest change to a sum, in a run whose arithmetic drifts.
std::optional<uint8_t> drift;

bool has(std::string_view text, std::string_view words) { return text.find(words) != std::string::npos; }

class Run {
 public:
  Run(const Scenario& scenario, Coverage& coverage, bool verbose)
      : scenario_(scenario), sim_(scenario, coverage, verbose) {
    drift = scenario.drifts ? std::optional<uint8_t>(0) : std::nullopt;
    while (reducers_.size() < scenario.pool_size()) {
      reducers_.push_back(std::make_unique<SimReducer>(sim_, reducers_.size()));
    }
    for (size_t reducer = 0; reducer < scenario.starts_at.size(); ++reducer) {
      if (scenario.starts_at[reducer] > 0s) reducers_[reducer]->kill(scenario.starts_at[reducer]);
    }
    sim_.is_up = [this](size_t reducer) { return reducers_[reducer]->is_up(); };
    for (const WorkerSpec& spec : scenario.workers)
      workers_.push_back(std::make_unique<SimWorker>(sim_, workers_.size(), spec));
    sim_.network.lose_packets(scenario.loss_odds);
    sim_.on_moment = [this](Moment moment) { arm(moment); };
    arm(Moment::kAtOnce);
  }
  // Closing a socket wakes the actor at its other end, so none may be open when the first actor goes.
  ~Run() {
    sim_.verbose = false;
    for (const auto& reducer : reducers_) reducer->kill(kNever);
  }

  Summary play() {
    for (const auto& worker : workers_) {
      while (!worker->outcome().is_over) {
        if (!sim_.clock.step(kHang)) throw Violation("hang: a worker never ended");
      }
    }
    for (size_t index = 0; index < workers_.size(); ++index) {
      workers_[index]->finish();
      compare_results(index);
      if (scenario_.workers[index].is_judged) judge(index);
    }
    judge_warnings();
    sim_.coverage[path("packets lost")] += sim_.network.losses();
    return {injected_, sim_.network.connections()};
  }

 private:
  void arm(Moment moment) {
    if (armed_ || injected_ == scenario_.faults.size() || scenario_.faults[injected_].moment != moment)
      return;
    armed_ = true;
    const Fault& fault = scenario_.faults[injected_];
    if (fault.trigger) return sim_.network.set_trigger(*fault.trigger, injector_);
    injector_.wake_at(injects_at_ = sim_.clock.now + fault.delay);
  }

  void inject_when_due() {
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

  void note(const Fault& fault) {
    const auto is_closing = [](const auto& worker) {
      return worker->outcome().closing_at != kNever && !worker->outcome().is_over;
    };
    ++sim_.coverage[path("faults")];
    if (std::ranges::any_of(workers_, &SimWorker::is_recovering))
      ++sim_.coverage[path("faults during a recovery")];
    if (std::ranges::any_of(workers_, is_closing)) ++sim_.coverage[path("faults during a close")];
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

  void inject(const Fault& fault) {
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
        return workers_[fault.worker]->abort();
      case Fault::kChangeWeights:
        return workers_[0]->change_weights();
      case Fault::kGrow:
        return workers_[0]->grow();
    }
  }

  void partition(const Fault& fault) {
    for (size_t worker = 0; worker < workers_.size(); ++worker) {
      for (size_t reducer = 0; reducer < reducers_.size(); ++reducer) {
        if ((fault.worker == kAny || fault.worker == worker) &&
            (fault.reducer == kAny || fault.reducer == reducer)) {
          sim_.network.block(worker, reducer, fault.direction, fault.layer, fault.length);
        }
      }
    }
  }

  void compare_results(size_t index) const {
    const Expectation& expected = scenario_.expected;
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
          expected.returns >= (scenario_.workers[other].is_judged ? Returns::kAlike : Returns::kAsOnCulprit);
      if (binds && scenario_.workers[index].is_judged && ours.size() < theirs.size()) {
        throw Violation(
            cat("worker ", index, " failed call ", ours.size() + 1, ", whose sums were all made"));
      }
    }
  }

  void judge(size_t index) {
    const Expectation& expected = scenario_.expected;
    const SimWorker::Outcome& outcome = workers_[index]->outcome();
    const auto blame = [index](const auto&... parts) { throw Violation(cat("worker ", index, parts...)); };
    if (injected_ > 0 && outcome.ended_at - first_fault_at_ > expected.within) {
      blame(" took ", format_seconds(outcome.ended_at - first_fault_at_), " to end");
    }
    if (outcome.longest_pause > expected.longest_pause)
      blame(" paused for ", format_seconds(outcome.longest_pause));
    if (outcome.closing_at != kNever &&
        outcome.reducers_in_use != expected.reducers_in_use.value_or(outcome.reducers_in_use))
      blame(" closed with ", outcome.reducers_in_use, " reducers in use");
    if (!outcome.failure || has_closing_rank_given_up()) return;
    if (expected.not_before > 0s && outcome.ended_at - first_fault_at_ < expected.not_before)
      blame(" gave up after only ", format_seconds(outcome.ended_at - first_fault_at_));
    const proto::Failure& failure = *outcome.failure;
    const auto is_said = [&](const std::string& words) { return has(failure.text, words); };
    if (failure.status != expected.status || !std::ranges::all_of(expected.words, is_said)) {
      blame(" failed with status ", static_cast<int>(failure.status), ": ", failure.text);
    }
    if (expected.culprit && !failure.ranks.contains(*expected.culprit))
      blame(" blames other ranks: ", failure.text);
    check_labels(failure.text);
    ++sim_.coverage[path("errors that named their cause")];
  }

  void judge_warnings() const {
    size_t bad_checksums = 0;
    for (const auto& worker : workers_) {
      for (const std::string& line : worker->outcome().warnings) {
        check_labels(line);
        bad_checksums += has(line, "checksum; trying") ? 1 : 0;
        if (scenario_.expected.blames_no_reducer && has(line, "is out of use"))
          throw Violation("a sound reducer was blamed: " + line);
      }
    }
    if (bad_checksums > sim_.network.flips()) throw Violation("there were more warnings than flipped bits");
    const std::string& words = scenario_.expected.warning;
    const auto has_words = [&](const std::string& line) { return has(line, words); };
    if (!words.empty() && std::ranges::none_of(workers_[0]->outcome().warnings, has_words))
      throw Violation("no warning said: " + words);
  }

  // Labels start at 70, so a lower digit shows a rank that was named without its label.
  void check_labels(const std::string& text) const {
    for (int rank = 0; rank < 6 && !scenario_.settings().labels.labels.empty(); ++rank) {
      if (has(text, cat("rank ", rank)) || has(text, cat("root ", rank)))
        throw Violation("a label is missing: " + text);
    }
  }

  // A closing rank stays for a bounded time only, which covers any one fault that leaves a reducer. This is
  // the one way in which the protocol gives up a job that waiting would have saved.
  bool has_closing_rank_given_up() const {
    return std::ranges::any_of(workers_, [this](const auto& worker) {
      const SimWorker::Outcome& outcome = worker->outcome();
      if (outcome.failure || scenario_.expected.outlasts_closing) return false;
      return outcome.closing_at != kNever &&
             outcome.ended_at - outcome.closing_at >= scenario_.settings().silence &&
             (injected_ > 1 || scenario_.pool_size() == 1 || !scenario_.starts_at.empty()) &&
             scenario_.expected.status == Status::kOk;
    });
  }

  const Scenario& scenario_;
  Simulation sim_;
  Actor injector_{sim_.clock, Duration::zero(), [this] { inject_when_due(); }};
  std::vector<std::unique_ptr<SimReducer>> reducers_;
  std::vector<std::unique_ptr<SimWorker>> workers_;

  size_t injected_ = 0;
  bool armed_ = false;
  Time injects_at_ = kNever;
  Time first_fault_at_ = kNever;
  TriggerPoint fired_at_;
};

}  // namespace

// The simulator is linked so that the reducers' calls of reduce::fold come here first.
decltype(reduce::fold) real_fold asm("__real_" FOLD_SYMBOL);
decltype(reduce::fold) drifting_fold asm("__wrap_" FOLD_SYMBOL);

void drifting_fold(proto::Dtype dtype, proto::Op op, std::span<const std::byte* const> inputs, std::byte* out,
                   size_t count) {
  real_fold(dtype, op, inputs, out, count);
  if (!drift) return;
  const std::byte change{++*drift};
  for (size_t i = 0; i < count; ++i) out[i * size_of(dtype)] ^= change;
}

Summary run(const Scenario& scenario, Coverage& coverage, bool verbose) {
  return Run(scenario, coverage, verbose).play();
}

}  // namespace allsum::sim
