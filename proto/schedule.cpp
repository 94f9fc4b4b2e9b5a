#include "proto/schedule.hpp"

#include <algorithm>
#include <tuple>
#include <utility>

#include "common/base/divide_up.hpp"

namespace allsum::proto {
namespace {

// Below this many bytes, spreading a call over one more reducer costs more in packets than it saves.
constexpr uint64_t kSmallestShare = 4096;
constexpr uint64_t kCutAlignment = 512;
static_assert(kCutAlignment % (kInt8GroupElements * sizeof(float)) == 0,
              "hosts cut their pieces at full width");
// A run fills the largest packet that a network card takes. Longer ones would leave lanes idle in short
// calls.
constexpr size_t kRunBytes = 64 << 10;
constexpr size_t kLongestRun = 8;

// The elements of the largest chunks that give every reducer the same number of them.
size_t even_chunk_elements(WireFormat format, uint64_t groups, size_t shares, size_t chunk_bytes) {
  const uint64_t most = std::max<uint64_t>(1, format.groups_in(chunk_bytes));
  const uint64_t least = divide_up(kSmallestShare, format.group_bytes());
  const uint64_t unit = divide_up(kCutAlignment, format.group_bytes());
  const uint64_t rounds = std::max<uint64_t>(1, divide_up(groups, shares * most));
  const uint64_t even = divide_up(groups, rounds * shares * unit) * unit;
  return std::min(most, std::max(even, least)) * format.group_elements();
}

// The whole numbers, at most kFullWeight and in lowest terms, whose ratios are nearest to those of `ideal`.
// On a fixed scale, the rounding of many small equal shares would add up on the few large ones.
std::vector<uint64_t> nearest_small_shares(std::vector<uint64_t> ideal) {
  const uint64_t largest = std::ranges::max(ideal);
  const auto rounded = [&](uint64_t share, uint64_t scale) {
    return share == 0 ? 0 : std::max<uint64_t>(1, (share * scale + largest / 2) / largest);
  };
  const auto error_at = [&](uint64_t scale) {
    uint64_t error = 0;
    for (const uint64_t share : ideal) {
      const uint64_t got = rounded(share, scale) * largest;
      error += std::max(got, share * scale) - std::min(got, share * scale);
    }
    return error;
  };
  // The smallest of equally good scales has no common factor.
  uint64_t best = 1;
  uint64_t least_error = error_at(best);
  for (uint64_t scale = 2; scale <= kFullWeight && least_error > 0; ++scale) {
    const uint64_t error = error_at(scale);
    if (error * best < least_error * scale) std::tie(best, least_error) = std::pair(scale, error);
  }
  for (uint64_t& share : ideal) share = rounded(share, best);
  return ideal;
}

// Each reducer's share of the chunks. Only integers are used, so that every rank gets the same.
std::vector<uint64_t> shares_of(const std::vector<Schedule::Target>& pool, size_t worker_hosts,
                                uint64_t capacity) {
  // A colocated reducer's traffic shares a worker's link. With N workers' hosts, m colocated reducers, and
  // spare ones that together carry as much as k links, all links are equally full when a colocated reducer's
  // share is to that of one spare link as N - k to N + m - 2.
  constexpr uint64_t kLink = uint64_t{kFullWeight} * kLinkCapacity;
  uint64_t colocated = 0;
  uint64_t spare = 0;
  for (const Schedule::Target& reducer : pool) {
    colocated += reducer.colocated && reducer.weight > 0 ? 1 : 0;
    spare += reducer.colocated ? 0 : reducer.weight * capacity;
  }
  const uint64_t for_spare = kFullWeight * capacity * (std::max<uint64_t>(worker_hosts + colocated, 3) - 2);
  const uint64_t for_colocated = kLink * worker_hosts - std::min(spare, kLink * worker_hosts);

  std::vector<uint64_t> shares;
  shares.reserve(pool.size());
  for (const Schedule::Target& reducer : pool)
    shares.push_back(reducer.weight * (reducer.colocated ? for_colocated : for_spare));
  return nearest_small_shares(std::move(shares));
}

}  // namespace

CallLayout::CallLayout(const Call& call, size_t world_size, size_t shares, size_t chunk_bytes)
    : count_(call.count),
      root_(call.root),
      parts_(call.kind == Kind::kReduceScatter || call.kind == Kind::kAllGather ? world_size : 1),
      step_(
          even_chunk_elements(call.format(), call.format().groups_for(count_) * parts_, shares, chunk_bytes)),
      chunks_(std::max<uint64_t>(1, divide_up(count_, step_) * parts_)) {}

CallLayout::Extent CallLayout::extent(uint64_t index) const {
  // The ranks' parts are interleaved, so that all their links work at once.
  const uint64_t offset = index / parts_ * step_;
  return {static_cast<uint16_t>(root_ + index % parts_), offset, std::min<uint64_t>(step_, count_ - offset)};
}

Schedule::Schedule(std::vector<Target> pool, size_t worker_hosts, size_t chunk_bytes, uint16_t capacity)
    : run_(std::clamp<size_t>(kRunBytes / chunk_bytes, 1, kLongestRun)) {
  if (std::ranges::none_of(pool, &Target::weight)) {
    for (Target& each : pool) each.weight = kFullWeight;
  }
  const std::vector<uint64_t> shares = shares_of(pool, worker_hosts, capacity);
  for (size_t place = 0; place < pool.size(); ++place) {
    const auto lanes = static_cast<uint16_t>(pool[place].lanes);
    const auto share = static_cast<uint16_t>(shares[place]);
    for (uint16_t ordinal = 0; ordinal < share; ++ordinal)
      pattern_.push_back({static_cast<uint16_t>(place), pool[place].slot, lanes, share, ordinal});
    lanes_ += size_t{lanes} * share;
  }
  // Turns are ordered by step / share, which spaces each reducer's evenly. Each reducer has its own phase, so
  // that those with equal small shares do not come in a bunch.
  const auto step = [&](const Turn& turn) { return 2 * (turn.ordinal * pool.size() + turn.place) + 1; };
  std::ranges::sort(pattern_, [&](const Turn& one, const Turn& other) {
    return std::pair(step(one) * other.share, one.place) < std::pair(step(other) * one.share, other.place);
  });
  largest_share_ = std::ranges::max(shares);
  width_ = divide_up(pattern_.size(), largest_share_);
  lanes_ = divide_up(lanes_, largest_share_);
}

}  // namespace allsum::proto
