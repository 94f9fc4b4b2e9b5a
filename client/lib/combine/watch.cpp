#include "client/lib/combine/watch.hpp"

#include "client/lib/core/settlement.hpp"
#include "client/lib/runtime/log.hpp"

namespace allsum::client {
namespace {

using namespace std::chrono_literals;
using proto::Failure;
using proto::Status;

constexpr Duration kPulseInterval = 50ms;
// How long a rail's failure waits for the world communicator to name the cause.
constexpr Duration kRailGrace = 1s;
// How long results may still trickle in once the world has lost a rank. After that, settling fetches them.
constexpr Duration kTrickleLimit = 500ms;

Failure from_record(const FailureRecord& record, size_t world_size) {
  const auto status = static_cast<Status>(record.status);
  return {.status = proto::is_fatal(status) ? status : Status::kPeerLost,
          .text = record.text.data(),
          .ranks = proto::ranks_where(world_size, [&](size_t rank) { return record.ranks[rank]; }),
          .call = record.call,
          .is_close = status == Status::kOk};
}

}  // namespace

FailureRecord to_record(const Failure& failure) {
  FailureRecord record = FailureRecord::of(
      failure.is_close ? ALLSUM_OK : static_cast<allsum_status>(failure.status), failure.text);
  for (const uint16_t rank : failure.ranks) record.ranks[rank] = true;
  record.call = failure.call;
  return record;
}

proto::Ranks TeamWatch::neighbours_where(const auto& holds) const {
  proto::Ranks ranks;
  for (size_t local = 0; local < pulses_.size(); ++local) {
    if (local != team_.local_rank() && holds(team_.segment.states()[local], pulses_[local]))
      ranks.push_back(static_cast<uint16_t>(team_.ranks()[local]));
  }
  return ranks;
}

std::optional<Failure> TeamWatch::check(bool has_moved, Time now) {
  if (std::exchange(was_idle_, pipeline_.oldest_call() == nullptr) || has_moved) progress_at_ = now;
  if (now >= pulses_due_) take_pulses(now);
  if (has_moved) return std::nullopt;

  const bool has_world_failed = world_ != nullptr && world_->has_failed();
  if (has_world_failed && world_->finished_calls() <= pipeline_.finished_calls()) return world_->failure();
  if (has_world_failed && world_->failure().status == Status::kPeerLost && !world_->failure().is_close &&
      now - progress_at_ > kTrickleLimit)
    return world_->failure();
  if (auto mismatch = pipeline_.mismatch()) return mismatch;
  std::optional<Failure> failure = lost_neighbour();
  if (!failure) failure = lost_rail(now);
  if (!failure) failure = late_neighbour(now);
  // A rank that has closed had finished this call, and is not the cause.
  return failure && has_world_failed && !world_->failure().is_close ? world_->failure() : failure;
}

bool TeamWatch::have_died(const proto::Ranks& ranks) const {
  return without(ranks, neighbours_where([](const Segment::RankState& state, const Pulse& pulse) {
                   return pulse.is_gone && !state.has_left;
                 }))
      .empty();
}

proto::Ranks TeamWatch::stopped_neighbours(Time now) const {
  return neighbours_where([&](const Segment::RankState& /*state*/, const Pulse& pulse) {
    return !pulse.is_gone && now - pulse.changed_at > settings_.silence;
  });
}

void TeamWatch::take_pulses(Time now) {
  pulses_due_ = now + kPulseInterval;
  ++team_.mine().beats;
  for (size_t local = 0; local < pulses_.size(); ++local) {
    if (local == team_.local_rank()) continue;
    Segment::RankState& state = team_.segment.states()[local];
    Pulse& pulse = pulses_[local];
    if (const uint64_t beats = state.beats; beats != pulse.beats) pulse = {beats, now};
    pulse.is_gone = state.alive.is_gone();
    // With several hosts, the world communicator says this.
    if (world_ != nullptr || pulse.is_gone || now - pulse.changed_at <= settings_.silence ||
        std::exchange(pulse.has_been_warned_of, true))
      continue;
    const proto::Ranks stopped = {static_cast<uint16_t>(team_.ranks()[local])};
    log(settings_, LogLevel::kWarning, describe_wait_for(describe_stopped(stopped, settings_), settings_));
  }
}

// One that has finished the oldest call has left all that this rank needs for it.
std::optional<Failure> TeamWatch::lost_neighbour() const {
  const uint64_t finished = pipeline_.finished_calls();
  for (const Segment::RankState& state : team_.segment.states()) {
    if (state.has_left && state.finished <= finished)
      return from_record(state.farewell, settings_.world_size);
  }
  const proto::Ranks dead = neighbours_where([&](const Segment::RankState& state, const Pulse& pulse) {
    return pulse.is_gone && !state.has_left && state.finished <= finished;
  });
  if (dead.empty()) return excluded_neighbour();
  return Failure{.status = Status::kPeerLost,
                 .text = cat("lost ", settings_.labels.format(dead), ": the process has ended"),
                 .ranks = dead};
}

std::optional<Failure> TeamWatch::excluded_neighbour() const {
  if ((team_.mine().rounds & Segment::kSealed) != 0) return given_up(settings_);
  const proto::Ranks sealed = neighbours_where([](const Segment::RankState& state, const Pulse& /*pulse*/) {
    return (state.rounds & Segment::kSealed) != 0;
  });
  return sealed.empty() ? std::nullopt : std::optional(excluded(sealed, settings_));
}

std::optional<Failure> TeamWatch::lost_rail(Time now) {
  std::optional<Failure> failure = rails_.failure_before(pipeline_.end_of_oldest_call());
  if (!failure) return std::nullopt;
  if (!rail_lost_at_) rail_lost_at_ = now;
  if (!world_->has_failed() && now - *rail_lost_at_ < kRailGrace) return std::nullopt;
  if (failure->status == Status::kTimedOut || failure->status == Status::kPoolLost)
    failure->call = pipeline_.oldest_call()->number;
  return failure;
}

// A wait for anything else is timed by the world communicator or by a rail.
std::optional<Failure> TeamWatch::late_neighbour(Time now) const {
  const proto::Call* call = pipeline_.oldest_call();
  if (call == nullptr || now - progress_at_ <= settings_.timeout) return std::nullopt;
  proto::Ranks ranks = stopped_neighbours(now);
  const bool are_stopped = !ranks.empty();
  if (!are_stopped && world_ == nullptr)
    ranks = neighbours_where([&](const Segment::RankState& state, const Pulse& /*pulse*/) {
      return state.announced < call->number;
    });
  if (ranks.empty()) return std::nullopt;
  return Failure{.status = Status::kTimedOut,
                 .text = cat(describe_timeout(*call, settings_), "still waiting for ",
                             are_stopped ? describe_stopped(ranks, settings_)
                                         : settings_.labels.format(ranks) + " to make it"),
                 .ranks = ranks,
                 .call = call->number};
}

}  // namespace allsum::client
