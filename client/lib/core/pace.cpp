#include "client/lib/core/pace.hpp"

#include <algorithm>

#include "common/base/link_model.hpp"

namespace allsum::client {
namespace {

using namespace std::chrono_literals;
using proto::Pace;
using PacedBy = PaceEvidence::Reducer;

// A thread that has work for this share of the time cannot keep a link full.
constexpr double kFullCpuLoad = 0.7;
// With less than this share on the workers' hosts, a larger pool would gain under a tenth.
constexpr double kMostColocatedShare = 0.12;
// Fewer chunks say nothing of one reducer.
constexpr uint64_t kLeastChunksToCompare = 8;
constexpr double kLaggingFactor = 3;
constexpr double kReducedShare = 0.7;

double real(uint64_t count) { return static_cast<double>(count); }

Seconds mean_wait_at(const PacedBy* reducer) {
  return reducer->answers.waited / real(std::max<uint64_t>(reducer->answers.chunks, 1));
}

// Chunks queue at the bottleneck.
const PacedBy* find_lagging(std::vector<const PacedBy*> pool) {
  std::erase_if(pool, [](const PacedBy* each) { return each->answers.chunks < kLeastChunksToCompare; });
  if (pool.size() < 2) return nullptr;
  std::ranges::sort(pool, {}, mean_wait_at);
  const Seconds usual = mean_wait_at(pool[(pool.size() - 1) / 2]);
  return mean_wait_at(pool.back()) > kLaggingFactor * usual + 1ms ? pool.back() : nullptr;
}

// Rank 0 deals less to a reducer that it has found slow.
const PacedBy* find_relieved(const std::vector<const PacedBy*>& pool) {
  if (pool.empty()) return nullptr;
  const auto [least, most] = std::ranges::minmax(pool, {}, [](auto* each) { return each->answers.chunks; });
  const uint64_t full = most->answers.chunks;
  return full >= kLeastChunksToCompare && real(least->answers.chunks) < kReducedShare * real(full) ? least
                                                                                                   : nullptr;
}

struct PaceVerdict {
  Pace pace;
  const PacedBy* reducer = nullptr;
};

PaceVerdict find_pace(const PaceEvidence& evidence) {
  const CallMeter::Reading& calls = evidence.calls;
  if (2 * calls.lead_in > calls.moving) return {Pace::kFirstAnswers};
  const auto& all = evidence.reducers;
  if (std::ranges::all_of(all, &PacedBy::is_here)) return {Pace::kWorkersCpu};

  std::vector<const PacedBy*> pool;
  uint64_t chunks = 0;
  uint64_t colocated_chunks = 0;
  for (const PacedBy& reducer : all) {
    if (!reducer.is_colocated) pool.push_back(&reducer);
    chunks += reducer.answers.chunks;
    colocated_chunks += reducer.is_colocated ? reducer.answers.chunks : 0;
  }
  const PacedBy& busiest = *std::ranges::max_element(all, {}, &PacedBy::cpu);
  const double reducers_load = Seconds(busiest.cpu) / std::max(calls.in_flight, 1ns);
  if (evidence.cpu_load > kFullCpuLoad) return {Pace::kWorkersCpu};
  if (reducers_load > kFullCpuLoad) return {Pace::kReducersCpu, &busiest};
  if (const PacedBy* lagging = find_lagging(pool)) return {Pace::kReducer, lagging};

  // The workers' hosts take what the pool cannot, and trials keep that split right.
  const bool has_trials = evidence.balances && pool.size() < all.size();
  if (pool.empty() || (has_trials && real(colocated_chunks) < kMostColocatedShare * real(chunks)))
    return {Pace::kLinks};
  if (const PacedBy* relieved = find_relieved(pool)) return {Pace::kReducer, relieved};
  return {has_trials ? Pace::kPool : Pace::kLinksOrPool};
}

}  // namespace

proto::Usage judge_pace(PaceEvidence evidence) {
  CallMeter::Reading& calls = evidence.calls;
  // On a long path a first answer is slow with no rank late.
  if (2 * evidence.round_trip > kLongestLeadIn) {
    for (Duration* time : {&calls.in_flight, &calls.moving, &calls.lead_in}) *time += calls.late;
    calls.late = {};
  }
  proto::Usage usage{.moving_us = static_cast<uint64_t>(calls.moving / 1us),
                     .late_us = static_cast<uint64_t>(calls.late / 1us)};
  if (calls.bytes == 0 || evidence.reducers.empty()) return usage;
  const PaceVerdict verdict = find_pace(evidence);
  usage.paced_us[static_cast<size_t>(verdict.pace)] = calls.in_flight / 1us;
  if (verdict.reducer != nullptr) verdict.reducer->name.copy(usage.reducer.data(), usage.reducer.size());

  const double hosts = real(evidence.hosts);
  const double part_of_host = hosts / real(evidence.world_size);
  // A reducer on this host takes this rank's bytes off the link, and puts the other hosts' on it.
  double up = 0;
  double down = 0;
  for (const PacedBy& reducer : evidence.reducers) {
    up += reducer.is_here ? (hosts - 1) * real(reducer.received) : real(reducer.sent);
    down += reducer.is_here ? (hosts - 1) * real(reducer.sent) : real(reducer.received);
  }
  // While calls overlap, one communicator's uplink works beside another's downlink, as under FSDP.
  const double alone = std::min(1.0, Seconds(calls.moving) / std::max(calls.in_flight, 1ns));
  const double both = std::min(up, down);
  usage.link_bytes = static_cast<uint64_t>(both + alone * (std::max(up, down) - both));
  usage.bytes = static_cast<uint64_t>(part_of_host * real(calls.bytes));
  usage.ring_bytes =
      static_cast<uint64_t>(part_of_host * ring_link_times(hosts) / 2 * real(calls.ring_passes_bytes));
  return usage;
}

}  // namespace allsum::client
