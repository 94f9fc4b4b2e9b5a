// Replaces nominal link rates and latency with what a run of allsum bench measured.
#include <algorithm>

#include "client/cli/command.hpp"
#include "client/cli/plan/plan.hpp"
#include "client/cli/report/display.hpp"
#include "common/base/text.hpp"

namespace allsum::cli {
namespace {

constexpr double kSmallBytes = 4 << 10;
constexpr double kLargeBytes = 256 << 10;
// Workers or reducers count as the bottleneck if their links are this nearly as busy as the other side's.
constexpr double kNearly = 0.9;

void take_rates(Hardware& links, const BenchResults& measured, std::vector<std::string>& notes) {
  BenchResults::AllReduceTime call = measured.calls.back();
  call.seconds -= std::min(2 * links.latency, call.seconds / 2);
  const double machine_gbps = measured.machine_gbps(call) / kPayloadShare;
  const double reducer_gbps = std::max(machine_gbps * measured.machines / measured.reducers,
                                       measured.reducer_alone_gbps.value_or(0) / kPayloadShare);
  const auto take = [&notes](double& rate, double found, std::string_view whose, bool was_limit) {
    if (rate == 0 || was_limit || found > rate) {
      notes.push_back(cat("Measured: ", whose, " link gives ", show_gbps(found),
                          rate == 0 ? " or more." : cat(", in place of ", show_gbps(rate), ".")));
      rate = found;
    } else {
      notes.push_back(
          cat("Measured: ", whose, " link was not the limit, so it stays at ", show_gbps(rate), "."));
    }
  };

  if (measured.machines == 1) {  // a load generator, whose link says nothing about a real worker's
    if (links.worker_gbps == 0) {
      links.worker_gbps = machine_gbps / (measured.workers * measured.jobs);
      notes.push_back(cat("One machine ran all the workers, and each got ", show_gbps(links.worker_gbps),
                          ". Give --worker-type or --worker-gbps for real ones."));
    }
    take(links.reducer_gbps, reducer_gbps, "a reducer's", true);
    if (measured.pool_is_local) {
      notes.emplace_back("That pool shared the generator's machine, so this shows its CPU and no network.");
    } else if (measured.generator_was_limit) {
      notes.emplace_back("The generator was the bottleneck of that run, so a reducer may give more.");
    }
    return;
  }
  // A run shows the rate of whichever side held it back, and only a lower bound for the other.
  if (links.worker_gbps == 0) {
    notes.emplace_back(
        "If the pool held that run back, the workers' links are faster and need more reducers. Give "
        "--worker-type or --worker-gbps to tell.");
  }
  const double worker_use = links.worker_gbps == 0 ? 0 : machine_gbps / links.worker_gbps;
  const double reducer_use = links.reducer_gbps == 0 ? 0 : reducer_gbps / links.reducer_gbps;
  take(links.worker_gbps, machine_gbps, "a worker's", worker_use >= kNearly * reducer_use);
  take(links.reducer_gbps, reducer_gbps, "a reducer's", reducer_use >= kNearly * worker_use);
}

}  // namespace

void calibrate(PlanInput& input) {
  const BenchResults& measured = *input.measured;
  const bool has_small = !measured.calls.empty() && measured.calls.front().bytes <= kSmallBytes;
  const bool has_large = !measured.calls.empty() && measured.calls.back().bytes >= kLargeBytes;
  require(
      has_small || has_large, "--calibrate: ", measured.file,
      " has no all-reduce that sent 256K or more, nor 4K or less; try `allsum bench --sizes 1K,64M -J FILE`");
  if (has_small) {
    input.hardware.latency = measured.calls.front().seconds / 2;
    input.calibration.push_back(
        cat("Measured: the latency is ", show_seconds(input.hardware.latency), " one way."));
  }
  if (has_large) {
    const Hardware nominal = input.hardware;
    take_rates(input.hardware, measured, input.calibration);
    // A measured rate has the machine's own cores in it, which outranks the rule for a core.
    if (input.hardware.worker_gbps != nominal.worker_gbps) input.hardware.worker_cpus = 0;
    if (input.hardware.reducer_gbps != nominal.reducer_gbps) input.hardware.reducer_cpus = 0;
  } else {
    input.calibration.emplace_back(
        "That run had no all-reduce that sent 256K or more, so the rates are still nominal.");
  }
}

void compare_wires(PlanInput& input) {
  const proto::Wire planned = input.workload.wire_taken(), ran = input.measured->wire.value_or(planned);
  if (ran == planned || input.measured->calls.back().bytes < kLargeBytes) return;
  input.calibration.push_back(cat("That run took the ", name_of(ran),
                                  " wire. Its rates count bytes as sent, so they hold for the ",
                                  name_of(planned), " wire unless a CPU was the limit."));
}

}  // namespace allsum::cli
