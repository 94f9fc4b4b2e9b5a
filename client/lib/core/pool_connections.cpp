#include "client/lib/core/pool_connections.hpp"

#include <algorithm>
#include <utility>

#include "common/base/text.hpp"

namespace allsum::client {
namespace {

using namespace std::chrono_literals;

// Well under the second that the other ranks give a rank whose connections have closed (see Liveness).
constexpr Duration kLongestRedialDelay = 400ms;
constexpr Duration kRedialAfterRefusal = 5s;
// With more bad checksums in a row, resending over a path would cost more than the path carries.
constexpr int kMostBadChecksums = 2;

uint32_t milliseconds_of(Duration time) {
  return static_cast<uint32_t>(std::min<int64_t>(time / 1ms, UINT32_MAX));
}

proto::Join join_of(const CoreSettings& settings, const ReducerPeer& peer, uint64_t job_incarnation) {
  return {
      .job = settings.job,
      .rank_incarnation = settings.rank_incarnation,
      .job_incarnation = job_incarnation,
      .rank = settings.rank,
      .world_size = settings.world_size,
      .chunk_bytes = static_cast<uint32_t>(settings.chunk_bytes),
      .window = static_cast<uint32_t>(settings.most_window),
      .wire = settings.wire,
      .silence_ms = milliseconds_of(settings.silence),
      .colocated = peer.colocated,
      .host_silence_ms = milliseconds_of(settings.host_silence),
      .rank_label = settings.labels.of(settings.rank),
      .host = settings.host,
      .combines = settings.combines,
      .own_reducer = peer.is_own() ? proto::OwnReducer() : settings.own_reducer,
      .generation = settings.generation,
      .attempt = settings.attempt,
      .open_as = settings.open_as,
      .is_joiner = settings.is_joiner,
      .launch = settings.launch,
      .global_rank = settings.global_rank.value_or(
          settings.labels.labels.empty() ? -1 : settings.labels.of(settings.rank)),
  };
}

}  // namespace

void PoolConnections::dial_if_due(size_t reducer) {
  ReducerPeer& peer = peers_[reducer];
  if (peer.state != ReducerPeer::State::kDown || peer.address.empty() || now_ < peer.history.dial_at) return;
  peer.state = ReducerPeer::State::kDialling;
  peer.last_heard = now_;
  io_.dial(reducer, peer.address, peer.secret);
}

void PoolConnections::on_connected(size_t reducer, bool colocated, uint64_t job_incarnation) {
  ReducerPeer& peer = peers_[reducer];
  peer.colocated = colocated;
  peer.state = ReducerPeer::State::kUp;
  peer.last_heard = peer.hears_us_at = now_;
  io_.send(reducer, join_of(settings_, peer, job_incarnation));
}

void PoolConnections::on_duplicate(size_t reducer) {
  drop(reducer, "it has another address too", Disposal::kClose);
  peers_[reducer].history.dial_at = now_ + std::min(kRedialAfterRefusal, settings_.silence);
}

void PoolConnections::on_report(size_t reducer) {
  if (std::exchange(peers_[reducer].is_parked, false)) io_.close_parked(reducer);
  peers_[reducer].has_failed = peers_[reducer].has_refused = false;
  peers_[reducer].history.redial_delay = {};
}

void PoolConnections::drop(size_t reducer, const std::string& why, Disposal disposal) {
  ReducerPeer& peer = peers_[reducer];
  if (peer.is_up()) io_.send(reducer, proto::Leave{proto::Status::kInProgress, 0, why});
  if (peer.is_up() && disposal == Disposal::kPark) {
    peer.is_parked = true;
    io_.park(reducer);
  } else {
    io_.hang_up(reducer);
  }
  peer.state = ReducerPeer::State::kDown;
  peer.last_error = why;
  peer.has_failed = true;
  peer.has_refused = false;
  peer.start.reset();
  peer.report.reset();
  FailureHistory& history = peers_[reducer].history;
  history.dial_at = now_ + history.redial_delay;
  // Where hosts cannot reach one another, each would otherwise dial all the others several times a second.
  const Duration longest =
      peer.is_own() && !peer.has_had_all_ranks ? kRedialAfterRefusal : kLongestRedialDelay;
  history.redial_delay = std::clamp<Duration>(2 * history.redial_delay, 25ms, longest);
}

void PoolConnections::drop_refused(size_t reducer, const std::string& why, Disposal disposal) {
  drop(reducer, why, disposal);
  peers_[reducer].has_refused = true;
  peers_[reducer].history.dial_at = now_ + std::min(kRedialAfterRefusal, settings_.silence);
}

bool PoolConnections::tolerate_damage(size_t reducer, const std::string& what) {
  FailureHistory& history = peers_[reducer].history;
  if (now_ - std::exchange(history.bad_checksum_at, now_) > settings_.silence) history.bad_checksums = 0;
  if (history.bad_checksums == kMostBadChecksums) return false;
  ++history.bad_checksums;
  if (peers_[reducer].is_up() || what != peers_[reducer].last_error)
    io_.log(LogLevel::kWarning, cat("reducer ", peers_[reducer].name, ": ", what, "; trying again"));
  return true;
}

void PoolConnections::on_toggled(size_t reducer, bool went_out) {
  FailureHistory& history = peers_[reducer].history;
  const Duration time_in_use = now_ - std::exchange(history.toggled_at, now_);
  if (!went_out) return;
  // Probation doubles each time that a reducer fails again soon after it has rejoined.
  const Duration silence = settings_.silence;
  const bool relapsed = std::exchange(history.has_been_out, true) && time_in_use < 4 * silence;
  history.probation = relapsed ? std::clamp(2 * history.probation, silence / 20, 60 * silence) : 0s;
}

bool PoolConnections::is_on_probation(size_t reducer, bool is_any_in_use) const {
  const FailureHistory& history = peers_[reducer].history;
  const Time until = std::max(history.toggled_at + history.probation, peers_[reducer].barred_until);
  // While no reducer is in use, an unreliable one is better than none.
  return now_ < (is_any_in_use ? until : std::min(until, history.toggled_at + settings_.silence / 20));
}

}  // namespace allsum::client
