#include "client/nccl/fast_socket/balancer.hpp"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <span>
#include <utility>

#include "client/nccl/fast_socket/wire.hpp"

namespace allsum::nccl {
namespace {

// Below this a piece costs more in system calls than it saves.
constexpr double kLeastPiece = 16 << 10;
// Before any lane has been measured. Only the ratios between lanes matter then.
constexpr double kFirstRate = 1e9;
// A rate is an average over about this many bytes. Samples count by their length, because a rate limiter lets
// a short piece through at once after a rest.
constexpr double kMemoryBytes = 2 << 20;
// One sample moves a rate's logarithm by at most this, so a pause at the receiver is not taken for a slow
// flow.
constexpr double kLargestStep = 0.5;
// One quick piece brings a rested lane back into use, at no more than this part of the fastest lane's rate.
constexpr double kComeback = 0.25;
// A lane that is too slow to be used is tried again with one small piece, after resting this many times as
// long as that piece should take. So trials cost little even if the lane is as slow as before.
constexpr double kRestFactor = 50;
constexpr double kLongestRestSeconds = 10;

struct Candidate {
  size_t lane;
  double rate;
  double behind;
  double share;
};

// Sets the shares at which all finish together. Those of lanes that are too far behind come out negative.
void level(std::span<Candidate> candidates, double bytes) {
  double rate = 0;
  for (const Candidate& c : candidates) {
    bytes += c.behind * c.rate;
    rate += c.rate;
  }
  for (Candidate& c : candidates) c.share = (bytes / rate - c.behind) * c.rate;
}

}  // namespace

Balancer::Shares Balancer::split(size_t bytes, Clock::time_point now) const {
  std::array<Candidate, kMaxDataSockets> all{};
  for (size_t i = 0; i < lanes_.size(); ++i) {
    const double rate = lanes_[i].rate > 0 ? lanes_[i].rate : fastest();
    all[i] = {i, rate, seconds_behind(lanes_[i], rate, now), 0};
  }
  std::span candidates(all.data(), lanes_.size());
  while (candidates.size() > 1) {
    level(candidates, static_cast<double>(bytes));
    const auto least = std::ranges::min_element(candidates, {}, &Candidate::share);
    if (least->share >= kLeastPiece) break;
    *least = candidates.back();
    candidates = candidates.first(candidates.size() - 1);
  }
  Shares shares{};
  const size_t odd_bytes = bytes - whole_lines(bytes);
  bytes -= odd_bytes;
  for (const Candidate& c : candidates.subspan(1)) {
    shares[c.lane] = std::min(bytes, whole_lines(static_cast<size_t>(c.share)));
    bytes -= shares[c.lane];
  }
  shares[candidates.front().lane] = bytes;

  constexpr auto kTrial = static_cast<size_t>(kLeastPiece);
  size_t& largest = *std::ranges::max_element(shares);
  for (size_t i = 0; i < lanes_.size() && largest >= 2 * kTrial; ++i) {
    if (shares[i] != 0 || !has_rested(lanes_[i], now)) continue;
    shares[i] = kTrial;
    largest -= kTrial;
  }
  size_t last = lanes_.size() - 1;
  while (shares[last] == 0 && last != candidates.front().lane) --last;
  shares[last] += odd_bytes;
  return shares;
}

void Balancer::deal(const Shares& shares, Clock::time_point now) {
  for (size_t i = 0; i < lanes_.size(); ++i) {
    Lane& lane = lanes_[i];
    if (shares[i] == 0) continue;
    lane.rate_is_stale |= has_rested(lane, now);
    if (lane.pieces.empty()) lane.since = now;
    lane.pieces.push_back(shares[i]);
  }
}

void Balancer::delivered(size_t index, size_t pieces, Clock::time_point now) {
  Lane& lane = lanes_[index];
  const auto end = lane.pieces.begin() + static_cast<ptrdiff_t>(pieces);
  const double seconds = std::max(Seconds(now - lane.since).count(), 1e-6);
  const double bytes = std::accumulate(lane.pieces.begin(), end, 0.0);
  lane.pieces.erase(lane.pieces.begin(), end);
  lane.since = now;
  if (lane.rate == 0) lane.rate = bytes / seconds;
  if (std::exchange(lane.rate_is_stale, false)) {
    lane.rate = std::max(lane.rate, std::min(bytes / seconds, fastest() * kComeback));
  }
  const double surplus = (bytes - lane.rate * seconds) / std::max(kMemoryBytes, bytes / kLargestStep);
  lane.rate *= std::exp(std::max(surplus, -kLargestStep));
}

double Balancer::seconds_behind(const Lane& lane, double rate, Clock::time_point now) {
  if (lane.pieces.empty()) return 0;
  // A piece that is overdue is expected to take as long again, so a stalled lane falls ever further behind.
  const double oldest_due_in =
      static_cast<double>(lane.pieces.front()) / rate - Seconds(now - lane.since).count();
  return std::abs(oldest_due_in) + std::accumulate(lane.pieces.begin() + 1, lane.pieces.end(), 0.0) / rate;
}

bool Balancer::has_rested(const Lane& lane, Clock::time_point now) {
  return lane.pieces.empty() && lane.rate > 0 &&
         Seconds(now - lane.since).count() >
             std::min(kRestFactor * kLeastPiece / lane.rate, kLongestRestSeconds);
}

double Balancer::fastest() const {
  const double rate = std::ranges::max_element(lanes_, {}, &Lane::rate)->rate;
  return rate > 0 ? rate : kFirstRate;
}

}  // namespace allsum::nccl
