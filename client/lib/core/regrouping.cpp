#include "client/lib/core/regrouping.hpp"

#include <algorithm>

#include "common/base/text.hpp"
#include "proto/limits.hpp"

namespace allsum::client {
namespace {

using proto::Failure;
using proto::Status;

constexpr int kMostBarrenAttempts = 3;
// All ranks begin to form a generation at once, so only a joiner that has gone makes them wait this long.
constexpr Duration kLeastJoinTimeout = std::chrono::seconds(2);

}  // namespace

void Seat::apply_to(CoreSettings& settings) const {
  std::vector<int> labels;
  if (!settings.labels.labels.empty() && members.size() == world_size) {
    for (const uint16_t member : members) labels.push_back(settings.labels.of(member));
  }
  settings.labels = {labels};
  settings.job = job;
  settings.generation = generation;
  settings.attempt = attempt;
  settings.rank = rank;
  settings.world_size = world_size;
  settings.invited = invited;
  settings.first_joiner = static_cast<uint16_t>(members.size());
  settings.is_joiner = false;
  settings.join_timeout = std::max(settings.silence, kLeastJoinTimeout);
}

Regrouping::Regrouping(const CoreSettings& settings, Council& council, Roster* door, NextGeneration& next,
                       Ballot::Wish wish, uint64_t finished_calls, uint64_t nonce)
    : settings_(settings),
      council_(council),
      door_(wish == Ballot::kStay ? door : nullptr),
      next_(next),
      ballot_{.wish = wish, .finished_calls = finished_calls, .nonce = nonce} {
  propose();
}

Council* Regrouping::awaited() const {
  if (phase_ == Phase::kForming) return nullptr;
  return phase_ == Phase::kWelcoming ? &next_.council() : &council_;
}

std::optional<Regrouping::Result> Regrouping::advance() {
  const std::optional<Failure> ending = council_.ending();
  if (phase_ == Phase::kWelcoming) {
    // Only an abort still counts. Any other failure is the new generation's, and its first call reports it.
    if (next_.council().take_ballots() || next_.council().ending()) return Result::kMoved;
    if (!ending || !is_local(ending->status)) return std::nullopt;
  } else if (phase_ == Phase::kForming) {
    check_next();
  } else if (const std::optional<Ballots> ballots = council_.take_ballots()) {
    return phase_ == Phase::kProposing ? on_proposals(*ballots) : on_votes(*ballots);
  }
  if (!ending) return std::nullopt;
  if (holds_next_) next_.abandon(false);
  failure_ = *ending;
  return Result::kFailed;
}

void Regrouping::propose() {
  joiners_.clear();
  ballot_.joining = 0;
  for (const proto::Joiner& party : door_ != nullptr ? door_->joiners() : std::vector<proto::Joiner>()) {
    if (settings_.world_size + ballot_.joining + party.ranks > proto::kMaxRanks) continue;
    joiners_.push_back(party);
    ballot_.joining += party.ranks;
  }
  ballot_.nonce = proto::mix(ballot_.nonce, 0);
  council_.cast(ballot_);
  phase_ = Phase::kProposing;
}

std::optional<Regrouping::Result> Regrouping::on_proposals(const Ballots& ballots) {
  if (ballot_.wish == Ballot::kLeave) return Result::kLeft;
  const proto::Ranks members = proto::ranks_where(ballots.size(), [&](size_t rank) {
    return ballots[rank].is_cast && ballots[rank].wish != Ballot::kLeave;
  });
  if (!members.contains(settings_.rank)) {
    failure_ = {Status::kPoolLost, "a reducer has left this rank's ballot out of a sum"};
    return Result::kFailed;
  }
  const Ballot& leader = ballots[members.front()];
  // A rank that shrinks does not expect joiners, and needs a new communicator whoever is left.
  const bool shrinks = std::ranges::count(ballots, Ballot::kShrink, &Ballot::wish) > 0;
  change_ = {complement_of(members, ballots.size()), static_cast<uint16_t>(shrinks ? 0 : leader.joining),
             UINT64_MAX};
  if (!shrinks && change_.gone.empty() && change_.joined == 0) return Result::kUnchanged;
  // A round that is made again after a loss has the same nonce, and must not give the same attempt.
  uint64_t attempt = proto::mix(leader.nonce, change_.joined);
  for (const uint16_t member : members) {
    change_.last_call = std::min(change_.last_call, ballots[member].finished_calls);
    attempt = proto::mix(attempt, member);
  }

  seat_ = {.job = settings_.job,
           .generation = settings_.generation + 1,
           .attempt = attempt,
           .rank = static_cast<uint16_t>(std::ranges::find(members, settings_.rank) - members.begin()),
           .world_size = static_cast<uint16_t>(members.size() + change_.joined),
           .members = members};
  if (seat_.rank == 0 && change_.joined > 0) invite();
  next_.form(seat_);
  holds_next_ = true;
  phase_ = Phase::kForming;
  return std::nullopt;
}

void Regrouping::invite() {
  const auto members = static_cast<uint16_t>(seat_.members.size());
  for (uint16_t first_rank = members; const proto::Joiner& party : joiners_) {
    door_->invite(
        {party.id, seat_.job, seat_.generation, seat_.attempt, members, first_rank, seat_.world_size});
    seat_.invited.push_back(party.id);
    first_rank += party.ranks;
  }
}

void Regrouping::check_next() {
  failure_ = next_.outcome();
  const bool has_lost_a_member = without(seat_.members, council_.departed()) != seat_.members;
  if (failure_.status == Status::kInProgress && !has_lost_a_member) return;
  Ballot vote = ballot_;
  vote.has_started = failure_.status == Status::kOk && !has_lost_a_member;
  if (!vote.has_started) abandon();
  council_.cast(vote);
  phase_ = Phase::kVoting;
}

std::optional<Regrouping::Result> Regrouping::on_votes(const Ballots& ballots) {
  const auto all_members = [&](bool Ballot::* holds) {
    return std::ranges::all_of(seat_.members, [&](uint16_t member) { return ballots[member].*holds; });
  };
  if (all_members(&Ballot::has_started)) {
    if (change_.joined == 0) return Result::kMoved;
    next_.council().cast({.wish = Ballot::kStay});
    phase_ = Phase::kWelcoming;
    return std::nullopt;
  }
  abandon();
  if (all_members(&Ballot::is_cast)) {
    door_ = nullptr;  // a joiner may be the cause, and must not cost the members their job
    if (++barren_attempts_ == kMostBarrenAttempts) {
      failure_.text = cat("generation ", seat_.generation, " did not start",
                          is_fatal(failure_.status) ? ": " + failure_.text : " on another rank");
      failure_.status = is_fatal(failure_.status) && failure_.status != Status::kPeerLost ? failure_.status
                                                                                          : Status::kTimedOut;
      failure_.ranks.clear();
      return Result::kFailed;
    }
  }
  propose();
  return std::nullopt;
}

void Regrouping::abandon() {
  if (std::exchange(holds_next_, false)) next_.abandon(true);
}

Joining::Joining(const proto::Invitation& invitation, uint16_t rank_in_party, NextGeneration& next)
    : next_(next), seat_{invitation.job,        invitation.generation,
                         invitation.attempt,    static_cast<uint16_t>(invitation.first_rank + rank_in_party),
                         invitation.world_size, proto::complement_of({}, invitation.members)} {
  next_.form(seat_);
}

std::optional<Failure> Joining::advance() {
  std::optional<Failure> result = outcome();
  if (result && result->status != Status::kOk) next_.abandon(false);
  return result;
}

std::optional<Failure> Joining::outcome() {
  if (!has_cast_) {
    Failure started = next_.outcome();
    if (started.status == Status::kInProgress) return std::nullopt;
    if (started.status != Status::kOk) return started;
    next_.council().cast({.wish = Ballot::kStay});
    has_cast_ = true;
  }
  std::optional<Failure> ending = next_.council().ending();
  const std::optional<Ballots> ballots = next_.council().take_ballots();
  if (!ballots) return ending;
  if (std::ranges::all_of(seat_.members, [&](uint16_t member) { return (*ballots)[member].is_cast; }))
    return Failure();
  return Failure{Status::kPeerLost, "the job lost a rank while it took this one in"};
}

}  // namespace allsum::client
