#include "tests/sim/run.hpp"

#include "tests/sim/elastic_worker.hpp"
#include "tests/sim/worker.hpp"

namespace allsum::sim {
namespace {

using proto::Status;

bool has(std::string_view text, std::string_view words) { return text.find(words) != std::string::npos; }

// Plays a job whose ranks are fixed, and judges how it has ended.
class FixedRun {
 public:
  explicit FixedRun(Stage& stage) : stage_(stage), sim_(stage.sim()), scenario_(sim_.scenario) {
    while (workers_.size() < scenario_.workers.size()) workers_.push_back(&stage.add<SimWorker>());
  }

  Summary play() {
    const Summary summary = stage_.play();
    injected_ = summary.faults;
    first_fault_at_ = stage_.first_fault_at();
    for (size_t index = 0; index < workers_.size(); ++index) {
      compare_results(index);
      if (scenario_.workers[index].is_judged) judge(index);
    }
    judge_warnings();
    return summary;
  }

 private:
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
    if (const Duration pause = workers_[index]->current().longest_pause(); pause > expected.longest_pause)
      blame(" paused for ", format_seconds(pause));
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
      for (const std::string& line : worker->current().warnings()) {
        check_labels(line);
        bad_checksums += has(line, "checksum; trying") ? 1 : 0;
        if (scenario_.expected.blames_no_reducer && has(line, "is out of use"))
          throw Violation("a sound reducer was blamed: " + line);
      }
    }
    if (bad_checksums > sim_.network.flips()) throw Violation("there were more warnings than flipped bits");
    const std::string& words = scenario_.expected.warning;
    const auto has_words = [&](const std::string& line) { return has(line, words); };
    if (!words.empty() && std::ranges::none_of(workers_[0]->current().warnings(), has_words))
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

  Stage& stage_;
  Simulation& sim_;
  const Scenario& scenario_;
  std::vector<SimWorker*> workers_;
  size_t injected_ = 0;
  Time first_fault_at_ = kNever;
};

// The Lineage judges what each worker does as it goes. This judges who was left in the end.
Summary play_elastic(Stage& stage) {
  const Scenario& scenario = stage.sim().scenario;
  Lineage lineage;
  std::vector<const ElasticWorker*> workers;
  while (workers.size() < scenario.workers.size()) workers.push_back(&stage.add<ElasticWorker>(lineage));
  const Summary summary = stage.play();
  for (size_t index = 0; index < workers.size(); ++index) {
    const std::optional<proto::Failure>& failure = workers[index]->failure();
    if (!workers[index]->has_taken_part()) continue;
    if (failure && scenario.workers[index].is_judged)
      throw Violation(cat("worker ", index, " did not go on: ", failure->text));
    if (failure) ++stage.sim().coverage[path("ranks that could not go on")];
    if (scenario.workers[index].is_judged &&
        workers[index]->longest_pause() > scenario.expected.longest_pause)
      throw Violation(cat("worker ", index, " paused for ", format_seconds(workers[index]->longest_pause())));
  }
  return summary;
}

}  // namespace

Summary run(const Scenario& scenario, Coverage& coverage, bool verbose) {
  Stage stage(scenario, coverage, verbose);
  return scenario.regroups_every > 0 ? play_elastic(stage) : FixedRun(stage).play();
}

}  // namespace allsum::sim
