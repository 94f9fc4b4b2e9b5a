// Finds the rate of a transfer that several ranks make together, with no idea beforehand of its size.
#pragma once

#include <algorithm>
#include <cstddef>
#include <functional>

#include "common/base/time.hpp"

namespace allsum {

// How many a probe keeps in flight, as NCCL does.
inline constexpr size_t kProbePieces = 8;

// Gives bytes a second, from rounds that double until one takes at least `least`. `time_round` moves that
// many bytes, and must give every rank the same time, so that all make the same rounds.
inline double probe_rate(Seconds least, const std::function<Seconds(size_t bytes)>& time_round) {
  // Enough to get past TCP's slow start and a rate limiter's burst, unless the link is very slow.
  constexpr size_t kEnoughBytes = 8 << 20;
  constexpr Seconds kLongRound(2);
  const Seconds latency = std::min({time_round(8), time_round(8), time_round(8)});
  least = std::max(least, 8 * latency);
  Seconds last_time{};
  double last_rate = 0;
  for (size_t bytes = 256 << 10;; bytes *= 2) {
    const Seconds time = time_round(bytes);
    const double rate = static_cast<double>(bytes) / std::max(time - latency, time / 2).count();
    // Two rounds count, so that one pause or lost packet does not decide.
    if (time >= least && last_time >= least / 4 && (bytes >= kEnoughBytes || time >= kLongRound))
      return std::max(rate, last_rate);
    last_time = time;
    last_rate = rate;
  }
}

}  // namespace allsum
