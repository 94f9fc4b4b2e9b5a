#include "proto/schedule.hpp"

#include <algorithm>
#include <numeric>
#include <utility>

namespace allsum::proto {
namespace {

// Below this many bytes, spreading a call over one more reducer costs more in packets than it saves.
constexpr uint64_t kSmallestShare = 4096;
constexpr uint64_t kCutAlignment = 512;
// A run fills the largest packet that a network card takes. Longer ones would leave lanes idle in short
// calls.
constexpr size_t kRunBytes = 64 << 10;
constexpr size_t kLongestRun = 8;

constexpr uint64_t divide_up(uint64_t value, uint64_t by) { return (value + by - 1) / by; }

// The largest chunks that give every reducer the same number of them.
size_t even_chunk_bytes(uint64_t call_bytes, size_t pool_size, size_t chunk_bytes) {
  const uint64_t rounds = std::max<uint64_t>(1, divide_up(call_bytes, pool_size * chunk_bytes));
  const uint64_t even = divide_up(call_bytes, rounds * pool_size * kCutAlignment) * kCutAlignment;
  return std::min<uint64_t>(chunk_bytes, std::max(even, kSmallestShare));
}

// Each reducer's share of the chunks, in lowest terms and at most kFullWeight. Only integers are used, so
// that every rank gets the same.
std::vector<uint64_t> shares_of(const std::vector<Schedule::Target>& pool, size_t worker_hosts) {
  // A colocated reducer's traffic shares a worker's link. With N workers' hosts, m colocated reducers and k
  // on spare hosts, all links are equally full when their shares are as N - k to N + m - 2. A colocated one
  // always gets a little, so that its rate is known if the spare ones prove slow.
  uint64_t colocated = 0;
  uint64_t spare = 0;
  for (const Schedule::Target& reducer : pool)
    (reducer.colocated ? colocated : spare) += reducer.lanes > 0 ? 1 : 0;
  const uint64_t for_spare = 64 * std::max<uint64_t>(worker_hosts + colocated, 3) - 128;
  const uint64_t for_colocated =
      std::max(64 * (worker_hosts - std::min(spare, worker_hosts)), for_spare / 64);

  std::vector<uint64_t> shares;
  shares.reserve(pool.size());
  for (const Schedule::Target& reducer : pool) {
    const uint64_t weight = reducer.lanes > 0 ? reducer.weight : 0;
    shares.push_back(weight * (reducer.colocated ? for_colocated : for_spare));
  }
  const uint64_t largest = std::ranges::max(shares);
  uint64_t common = 0;
  for (uint64_t& share : shares) {
    if (share > 0) share = std::max<uint64_t>(1, share * kFullWeight / largest);
    common = std::gcd(common, share);
  }
  for (uint64_t& share : shares) share /= common;  // NOLINT(clang-analyzer-core.DivideZero): one is in use
  return shares;
}

}  // namespace

CallLayout::CallLayout(const Call& call, size_t world_size, size_t pool_size, size_t chunk_bytes)
    : count_(call.count),
      root_(call.root),
      parts_(call.kind == Kind::kReduceScatter || call.kind == Kind::kAllGather ? world_size : 1),
      step_(even_chunk_bytes(count_ * parts_ * size_of(call.wire), pool_size, chunk_bytes) /
            size_of(call.wire)),
      chunks_(std::max<uint64_t>(1, divide_up(count_, step_) * parts_)) {}

CallLayout::Extent CallLayout::extent(uint64_t index) const {
  // The ranks' parts are interleaved, so that all their links work at once.
  const uint64_t offset = index / parts_ * step_;
  return {static_cast<uint16_t>(root_ + index % parts_), offset, std::min<uint64_t>(step_, count_ - offset)};
}

Schedule::Schedule(std::vector<Target> pool, size_t worker_hosts, size_t chunk_bytes)
    : run_(std::clamp<size_t>(kRunBytes / chunk_bytes, 1, kLongestRun)) {
  if (std::ranges::none_of(pool, [](const Target& each) { return each.lanes > 0 && each.weight > 0; })) {
    for (Target& each : pool) each.weight = kFullWeight;
  }
  const std::vector<uint64_t> shares = shares_of(pool, worker_hosts);
  for (size_t reducer = 0; reducer < pool.size(); ++reducer) {
    const auto lanes = static_cast<uint16_t>(pool[reducer].lanes);
    const auto share = static_cast<uint16_t>(shares[reducer]);
    for (uint16_t ordinal = 0; ordinal < share; ++ordinal)
      pattern_.push_back({static_cast<uint16_t>(reducer), lanes, share, ordinal});
    lanes_ += size_t{lanes} * share;
  }
  // Slots are ordered by step / share, which spaces each reducer's evenly. Each reducer has its own phase, so
  // that those with equal small shares do not come in a bunch.
  const auto step = [&](const Assignment& assignment) {
    return 2 * (assignment.ordinal * pool.size() + assignment.reducer) + 1;
  };
  std::ranges::sort(pattern_, [&](const Assignment& one, const Assignment& other) {
    return std::pair(step(one) * other.share, one.reducer) <
           std::pair(step(other) * one.share, other.reducer);
  });
  largest_share_ = std::ranges::max(shares);
  width_ = divide_up(pattern_.size(), largest_share_);
  lanes_ = divide_up(lanes_, largest_share_);
}

}  // namespace allsum::proto
