#include "client/lib/combine/host_council.hpp"

#include <algorithm>

#include "common/net/clock.hpp"

namespace allsum::client {
namespace {

uint64_t rounds_of(const Segment::RankState& state) { return state.rounds & ~Segment::kSealed; }
bool is_sealed(const Segment::RankState& state) { return (state.rounds & Segment::kSealed) != 0; }

}  // namespace

void HostCouncil::cast(Ballot ballot) {
  if (ballot.wish != Ballot::kNone) roster_.set_goes_on(ballot.has_started);
  ballot.is_cast = true;
  Segment::RankState& mine = team_.mine();
  uint64_t before = round_++;
  mine.ballots[round_ % mine.ballots.size()] = ballot;
  mine.rounds.compare_exchange_strong(before, round_);  // it fails once this rank is sealed
  cast_at_ = awake_.at(net::now());
  ring_all();
}

std::optional<Ballots> HostCouncil::take_ballots() {
  if (ending_) return std::nullopt;
  const proto::Ranks gone = departed();  // first, since a rank may cast and then go
  const std::span states = team_.segment.states();
  const proto::Ranks absent =
      proto::ranks_where(states.size(), [&](size_t rank) { return rounds_of(states[rank]) < round_; });
  if (const proto::Ranks late = without(absent, gone); !late.empty() && !is_sealed(team_.mine())) {
    if (awake_.at(net::now()) - cast_at_ > settings_.timeout) {
      ending_ = {
          .status = proto::Status::kTimedOut,
          .text = cat(describe_timeout({}, settings_), "still waiting for ", settings_.labels.format(late)),
          .ranks = late};
    }
    return std::nullopt;
  }
  Ballots ballots(states.size());
  for (const uint16_t rank : complement_of(absent, states.size()))
    ballots[rank] = states[rank].ballots[round_ % 2];

  // Last, since the others do not wait for a sealed rank before they write over their ballots.
  proto::View view{.departed = absent, .ended = absent};
  if (is_sealed(team_.mine())) view.departed = {settings_.rank};
  std::erase_if(view.ended, [&](uint16_t rank) { return states[rank].has_left && states[rank].goes_on; });
  ending_ = objection_to(view, settings_);
  return ending_ ? std::nullopt : std::optional(ballots);
}

bool HostCouncil::is_convened() const {
  return std::ranges::any_of(team_.segment.states(),
                             [this](const Segment::RankState& state) { return rounds_of(state) > round_; });
}

proto::Ranks HostCouncil::departed() {
  return proto::ranks_where(team_.segment.states().size(), [this](size_t rank) {
    Segment::RankState& state = team_.segment.states()[rank];
    return rank != team_.local_rank() && (state.has_left || is_sealed(state) || state.alive.is_gone());
  });
}

void HostCouncil::exclude(const proto::Ranks& ranks) {
  for (const uint16_t rank : ranks) team_.segment.states()[rank].rounds |= Segment::kSealed;
  ring_all();
}

void HostCouncil::ring_all() const {
  for (Segment::RankState& state : team_.segment.states()) state.bell.ring();
}

}  // namespace allsum::client
