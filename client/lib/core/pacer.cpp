#include "client/lib/core/pacer.hpp"

namespace allsum::client {
namespace {

using namespace std::chrono_literals;

// One chunk going there, one being summed, and one coming back.
constexpr size_t kLeastChunks = 3;
// The least in flight on a lane, and in all. With fewer packets behind it, TCP finds a lost one only by a
// timeout.
constexpr size_t kLeastLaneBytes = 24 << 10;
constexpr size_t kLeastBytes = 256 << 10;
// Beyond this, what a rank sends queues on the reducers' links, in front of other jobs' calls. The other
// ranks' chunks keep those links busy, so one chunk a lane is enough, unless packets get lost.
constexpr double kCrowded = 2;
constexpr Duration kLossMemory = 1min;
// Beyond the network's round trip, a chunk waits for threads to wake on every rank and on its reducer.
constexpr Seconds kSlack = 5ms;
constexpr double kMostSlackBytes = 1 << 20;
// From this rate on a link, a lane has that much in flight, so that system calls are large. Below it the
// amount falls steeply, since the CPU matters less and a queue lasts longer.
constexpr double kFastRate = 2e9 / 8;
constexpr double kFastLaneBytes = 384 << 10;
constexpr size_t kBestBatch = 256 << 10;
// A little over TCP's shortest retransmission timeout.
constexpr Seconds kLossTime = 300ms;
// A window's worth of each call is copied for a replay, so on a fast link a whole timeout's would cost too
// much.
constexpr size_t kMostWindowForLosses = 8 << 20;

}  // namespace

void Pacer::set_path(const Path& path) {
  const size_t before = in_flight();
  path_ = path;
  path_.crowding = std::max(path.crowding, 1.0);
  flight_.reset();
  set_allowance(before / path.lanes);
}

void Pacer::on_timeout(Time now) { lossy_until_ = now + kLossMemory; }

void Pacer::measure(uint64_t backlog, Time now) {
  is_lossy_ = now < lossy_until_;
  if (flight_ && answered_ - flight_->answered_at_start >= in_flight() && now > flight_->start) {
    const auto bytes = static_cast<double>(answered_ - flight_->answered_at_start);
    rates_[flights_++ % rates_.size()] = bytes / Seconds(now - flight_->start).count();
    const double lane_rate = rate() / static_cast<double>(path_.lanes);
    const double speed = std::min(1.0, rate() * path_.crowding / kFastRate);
    const double slack =
        std::clamp(lane_rate * kSlack.count(), speed * speed * kFastLaneBytes, kMostSlackBytes);
    const double needed = lane_rate * Seconds(2 * path_.round_trip).count() + slack;
    set_allowance(
        std::clamp(static_cast<size_t>(needed), allowance_.in_flight / 2, allowance_.in_flight * 2));
    flight_.reset();
  }
  // A flight starts at an answer, not at a send, so that a late rank is not taken for a slow link.
  if (backlog == 0) {
    flight_.reset();
  } else if (!flight_ && backlog >= in_flight()) {
    flight_ = Flight{now, answered_};
  }
}

size_t Pacer::lead() const {
  return std::max(4 * in_flight(), static_cast<size_t>(rate() * kLossTime.count()));
}

// A call's chunks may be as small as half their size.
size_t Pacer::needed_window() const {
  return std::max(2 * in_flight(), std::min(lead(), kMostWindowForLosses));
}

void Pacer::set_allowance(size_t in_flight) {
  const size_t least =
      path_.crowding > kCrowded && !is_lossy_
          ? path_.chunk_bytes
          : std::max({kLeastChunks * path_.chunk_bytes, kLeastLaneBytes, kLeastBytes / path_.lanes});
  allowance_.in_flight = std::max(in_flight, least);
  allowance_.batch = std::min({allowance_.in_flight - least, allowance_.in_flight / 2, kBestBatch});
}

}  // namespace allsum::client
