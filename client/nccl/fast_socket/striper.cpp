#include "client/nccl/fast_socket/striper.hpp"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <span>
#include <utility>

#include "client/nccl/fast_socket/wire.hpp"

namespace allsum::nccl {
namespace {

// A smaller stripe costs more in system calls than it saves.
constexpr double kMinStripe = 16 << 10;
// The rate assumed before any flow has been measured. Only the ratios between flows matter then.
constexpr double kInitialRate = 1e9;
// A rate is averaged over about this many bytes. Samples are weighted by their size, because a rate limiter
// lets a short stripe through at once after an idle period.
constexpr double kAveragingBytes = 2 << 20;
// The most that one sample moves a rate's logarithm, so a pause at the receiver is not taken for a slow flow.
constexpr double kLargestStep = 0.5;
// After one fast probe, an unused flow is credited with at most this fraction of the fastest flow's rate.
constexpr double kMaxRateAfterProbe = 0.25;
// A flow that is too slow to be used is probed with one small stripe, after idling this many times as long as
// that stripe should take. So probes cost little even if the flow is as slow as before.
constexpr double kProbeIntervalFactor = 50;
constexpr double kMaxProbeIntervalSeconds = 10;

struct Allocation {
  size_t flow;
  double rate;
  double backlog_seconds;
  double share;
};

// Sets the shares with which all flows finish together. A flow that is too far behind gets a negative one.
void equalize(std::span<Allocation> allocations, double bytes) {
  double rate = 0;
  for (const Allocation& a : allocations) {
    bytes += a.backlog_seconds * a.rate;
    rate += a.rate;
  }
  for (Allocation& a : allocations) a.share = (bytes / rate - a.backlog_seconds) * a.rate;
}

}  // namespace

Striper::Shares Striper::split(size_t bytes, Clock::time_point now, size_t most_flows) const {
  const size_t flows = std::min(flows_.size(), most_flows);
  std::array<Allocation, kMaxDataSockets> all{};
  for (size_t i = 0; i < flows; ++i) {
    const double rate = flows_[i].rate > 0 ? flows_[i].rate : fastest();
    all[i] = {i, rate, backlog_seconds(flows_[i], rate, now), 0};
  }
  std::span allocations(all.data(), flows);
  while (allocations.size() > 1) {
    equalize(allocations, static_cast<double>(bytes));
    const auto least = std::ranges::min_element(allocations, {}, &Allocation::share);
    if (least->share >= kMinStripe) break;
    *least = allocations.back();
    allocations = allocations.first(allocations.size() - 1);
  }
  Shares shares{};
  const size_t odd_bytes = bytes - whole_lines(bytes);
  bytes -= odd_bytes;
  for (const Allocation& a : allocations.subspan(1)) {
    shares[a.flow] = std::min(bytes, whole_lines(static_cast<size_t>(a.share)));
    bytes -= shares[a.flow];
  }
  shares[allocations.front().flow] = bytes;

  constexpr auto kProbe = static_cast<size_t>(kMinStripe);
  size_t& largest = *std::ranges::max_element(shares);
  for (size_t i = 0; i < flows && largest >= 2 * kProbe; ++i) {
    if (shares[i] != 0 || !is_due_for_probe(flows_[i], now)) continue;
    shares[i] = kProbe;
    largest -= kProbe;
  }
  size_t last = flows - 1;
  while (shares[last] == 0 && last != allocations.front().flow) --last;
  shares[last] += odd_bytes;
  return shares;
}

void Striper::assign(const Shares& shares, Clock::time_point now) {
  for (size_t i = 0; i < flows_.size(); ++i) {
    Flow& flow = flows_[i];
    if (shares[i] == 0) continue;
    flow.rate_is_stale |= is_due_for_probe(flow, now);
    if (flow.stripes.empty()) flow.since = now;
    flow.stripes.push_back(shares[i]);
  }
}

void Striper::delivered(size_t index, size_t stripes, Clock::time_point now) {
  Flow& flow = flows_[index];
  const auto end = flow.stripes.begin() + static_cast<ptrdiff_t>(stripes);
  const double seconds = std::max(Seconds(now - flow.since).count(), 1e-6);
  const double bytes = std::accumulate(flow.stripes.begin(), end, 0.0);
  flow.stripes.erase(flow.stripes.begin(), end);
  flow.since = now;
  if (flow.rate == 0) flow.rate = bytes / seconds;
  if (std::exchange(flow.rate_is_stale, false)) {
    flow.rate = std::max(flow.rate, std::min(bytes / seconds, fastest() * kMaxRateAfterProbe));
  }
  const double surplus = (bytes - flow.rate * seconds) / std::max(kAveragingBytes, bytes / kLargestStep);
  flow.rate *= std::exp(std::max(surplus, -kLargestStep));
}

double Striper::backlog_seconds(const Flow& flow, double rate, Clock::time_point now) {
  if (flow.stripes.empty()) return 0;
  // An overdue stripe is expected to take as long again as it is late, so a stalled flow's backlog grows.
  const double oldest_due_in =
      static_cast<double>(flow.stripes.front()) / rate - Seconds(now - flow.since).count();
  return std::abs(oldest_due_in) + std::accumulate(flow.stripes.begin() + 1, flow.stripes.end(), 0.0) / rate;
}

bool Striper::is_due_for_probe(const Flow& flow, Clock::time_point now) {
  return flow.stripes.empty() && flow.rate > 0 &&
         Seconds(now - flow.since).count() >
             std::min(kProbeIntervalFactor * kMinStripe / flow.rate, kMaxProbeIntervalSeconds);
}

double Striper::fastest_measured() const { return std::ranges::max_element(flows_, {}, &Flow::rate)->rate; }

double Striper::fastest() const { return fastest_measured() > 0 ? fastest_measured() : kInitialRate; }

}  // namespace allsum::nccl
