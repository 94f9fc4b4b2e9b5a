#include <unistd.h>

#include <charconv>
#include <csignal>
#include <cstdio>
#include <map>
#include <numeric>

#include "common/base/text.hpp"
#include "tests/sim/run.hpp"

namespace {

using namespace allsum::sim;
using allsum::cat;

constexpr const char* kUsage =
    "usage: simulator runs COUNT [FIRST_SEED]   random runs, one for each seed\n"
    "       simulator replay SEED               one of those, with everything that happens in it\n"
    "       simulator cuts                      a small job, with a connection cut at each byte in turn\n"
    "       simulator flips                     the same, with a bit flipped in each byte\n"
    "       simulator deaths                    a shrink and a join, with each worker killed at each of its "
    "bytes\n"
    "       simulator limits                    jobs just inside and just outside a time limit\n";
constexpr size_t kMostShown = 10;
// With this many runs, every path is taken many times.
constexpr uint64_t kRunsForAllPaths = 4000;

std::string current;  // what to say if the code under test crashes

void on_crash(int signal) {
  [[maybe_unused]] const ssize_t written = write(STDOUT_FILENO, current.data(), current.size());
  (void)std::signal(signal, SIG_DFL);
  (void)std::raise(signal);
}

class Batch {
 public:
  std::optional<Summary> play(const Scenario& scenario, const std::string& name, bool verbose = false) {
    current = cat("FAILED ", name, " (", scenario.family, "): crash\n");
    ++families_[scenario.family];
    try {
      return run(scenario, coverage_, verbose);
    } catch (const std::exception& error) {
      ++failures_;
      std::puts(cat("FAILED ", name, " (", scenario.family, "): ", error.what()).c_str());
      return std::nullopt;
    }
  }

  bool has_seen_enough() const { return failures_ >= kMostShown; }

  // The exit status. Each path in `required` must have been taken.
  int report(const std::vector<size_t>& required) {
    for (const auto& [family, runs] : families_) std::puts(cat(runs, " runs: ", family).c_str());
    for (size_t i = 0; i < coverage_.size(); ++i) std::puts(cat(coverage_[i], " ", kPathNames[i]).c_str());
    if (failures_ > 0) return 1;
    const auto untested = std::ranges::find(required, 0, [this](size_t i) { return coverage_[i]; });
    if (untested == required.end()) return 0;
    std::puts(cat("UNTESTED: there were no ", kPathNames[*untested]).c_str());
    return 1;
  }

 private:
  Coverage coverage_{};
  std::map<std::string_view, uint64_t> families_;
  size_t failures_ = 0;
};

int random_runs(uint64_t count, uint64_t first_seed) {
  Batch batch;
  for (uint64_t seed = first_seed; seed - first_seed < count && !batch.has_seen_enough(); ++seed) {
    batch.play(random_scenario(seed), cat("seed ", seed));
  }
  std::vector<size_t> required(count >= kRunsForAllPaths ? kPathNames.size() : 0);
  std::iota(required.begin(), required.end(), 0);
  return batch.report(required);
}

int replay(uint64_t seed) {
  const Scenario scenario = random_scenario(seed);
  const allsum::client::CoreSettings& settings = scenario.settings();
  std::puts(cat(scenario.family, ": ", settings.world_size, " ranks, ", scenario.pool_size(), " reducers, ",
                scenario.workers[0].steps.size(), " calls, chunks of ", settings.chunk_bytes,
                " bytes, window ", settings.window, ", silence ", allsum::format_seconds(settings.silence))
                .c_str());
  return Batch().play(scenario, cat("seed ", seed), true) ? 0 : 1;
}

int limits() {
  Batch batch;
  for (uint64_t seed = 1; seed <= 40; ++seed) batch.play(limit_scenario(seed), cat("limit ", seed));
  return batch.report({});
}

int at_each_byte(Fault::Kind kind, const std::vector<size_t>& required) {
  Batch batch;
  for (const size_t pool_size : {1, 2}) {
    Scenario scenario = small_scenario(pool_size);
    scenario.expected.blames_no_reducer = kind == Fault::kFlip;
    const size_t connections = batch.play(scenario, "no fault").value_or(Summary{}).connections;
    for (size_t pipe = 0; pipe < 2 * connections; ++pipe) {
      // Until the fault would come after the pipe's last byte.
      for (size_t offset = 0; !batch.has_seen_enough(); ++offset) {
        scenario.faults = {
            {.kind = kind,
             .trigger = ByteTrigger{
                 .bytes = offset, .chunks = std::nullopt, .connection = pipe / 2, .direction = pipe % 2}}};
        const auto summary =
            batch.play(scenario, cat("pool of ", pool_size, ", pipe ", pipe, ", byte ", offset));
        if (summary && summary->faults == 0) break;
      }
    }
  }
  return batch.report(required);
}

// The count starts with the change, and has every byte to and from the victim.
int deaths() {
  Batch batch;
  for (Scenario scenario : {small_shrink(), small_join()}) {
    const Moment start = scenario.faults.empty() ? Moment::kChange : Moment::kAtOnce;
    Fault& fault = scenario.faults.emplace_back(Fault{.kind = Fault::kKillWorker, .moment = start});
    for (fault.worker = 0; fault.worker < scenario.workers.size(); ++fault.worker) {
      for (size_t offset = 0; !batch.has_seen_enough(); ++offset) {
        fault.trigger = {.bytes = offset, .chunks = std::nullopt, .worker = fault.worker};
        const auto summary = batch.play(scenario, cat("worker ", fault.worker, ", byte ", offset));
        if (summary && summary->faults < scenario.faults.size()) break;
      }
    }
  }
  return batch.report({path("chunks passed on by a survivor"), path("ranks lost while others settle"),
                       path("generations abandoned"), path("invitations that came to nothing"),
                       path("ranks that joined")});
}

}  // namespace

int main(int argc, char** argv) {
  (void)std::setvbuf(stdout, nullptr, _IOLBF, 0);
  for (const int signal : {SIGSEGV, SIGABRT, SIGFPE}) (void)std::signal(signal, on_crash);
  std::string_view command = argc > 1 ? argv[1] : "";
  std::vector<uint64_t> numbers;
  for (int index = 2; index < argc; ++index) {
    const std::string_view text = argv[index];
    const auto [end, error] = std::from_chars(text.begin(), text.end(), numbers.emplace_back());
    if (error != std::errc() || end != text.end()) command = "";
  }
  if (command == "runs" && numbers.size() == 1) return random_runs(numbers[0], 1);
  if (command == "runs" && numbers.size() == 2) return random_runs(numbers[0], numbers[1]);
  if (command == "replay" && numbers.size() == 1) return replay(numbers[0]);
  if (command == "deaths" && numbers.empty()) return deaths();
  if (command == "limits" && numbers.empty()) return limits();
  if (command == "cuts" && numbers.empty()) {
    return at_each_byte(Fault::kReset, {path("reducers taken out"), path("reducers taken back"),
                                        path("replays for a call that had returned"),
                                        path("partial chunks dropped"), path("faults during a close")});
  }
  if (command == "flips" && numbers.empty())
    return at_each_byte(Fault::kFlip, {path("bad checksums"), path("replays for a call that had returned"),
                                       path("faults during a close")});
  (void)std::fputs(kUsage, stderr);
  return 2;
}
