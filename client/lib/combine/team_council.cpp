#include "client/lib/combine/team_council.hpp"

#include <algorithm>
#include <cstring>

namespace allsum::client {
namespace {

// A piece travels as a sum to which all other ranks add zeros. A last word shows that its holder took part.
constexpr size_t kPieceWords = Segment::kPieceBytes / sizeof(uint64_t);

}  // namespace

TeamCouncil::TeamCouncil(const Team& team, PiecePipeline& pipeline, Communicator& world)
    : team_(team),
      pipeline_(pipeline),
      world_(world),
      rounds_(team.map.hosts() > 1 ? world.council() : on_host_) {}

void TeamCouncil::cast(Ballot ballot) {
  std::unique_lock lock(mutex_);
  wanted_ = ballot;
  lock.unlock();
  team_.mine().bell.ring();
}

std::optional<Ballots> TeamCouncil::take_ballots() {
  const std::lock_guard lock(mutex_);
  return std::exchange(ballots_, std::nullopt);
}

void TeamCouncil::wait(Duration limit) {
  std::unique_lock lock(mutex_);
  changed_.wait_for(lock, limit, [this] { return ballots_ || ending_; });
}

std::optional<proto::Failure> TeamCouncil::ending() {
  const std::lock_guard lock(mutex_);
  return ending_;
}

void TeamCouncil::end(const proto::Failure& why) {
  const std::lock_guard lock(mutex_);
  if (!ending_) ending_ = why;
  changed_.notify_all();
}

void TeamCouncil::begin_settling(const proto::Failure& loss) {
  if (!loss_) loss_ = loss;
}

bool TeamCouncil::advance() {
  if (fetch_) return take_piece();
  if (!is_in_round_) return is_in_round_ = begin_round();
  const std::optional<Ballots> ballots = rounds_.take_ballots();
  if (!ballots) return false;
  is_in_round_ = false;
  on_ballots(*ballots);
  return true;
}

bool TeamCouncil::begin_round() {
  std::unique_lock lock(mutex_);
  Ballot ballot = wanted_.value_or(Ballot());
  lock.unlock();
  if (ballot.wish == Ballot::kNone) {
    if (!loss_ || has_settled_) return false;
    const bool is_convened =
        &rounds_ == &on_host_ ? on_host_.is_convened() : world_.call_queue().has_been_cut();
    if (loss_->is_close && !is_convened) return false;
    // A ballot in the view that has the lost rank could meet a marker of its, and count as a mismatch.
    if (&rounds_ != &on_host_ && rounds_.departed().empty()) return false;
  }
  ballot.is_stuck = is_stuck_;
  ballot.collected = pipeline_.collected();
  rounds_.cast(ballot);
  return true;
}

void TeamCouncil::on_ballots(const Ballots& ballots) {
  const proto::Ranks absent =
      proto::ranks_where(ballots.size(), [&](size_t rank) { return !ballots[rank].is_cast; });
  if (!absent.empty())
    begin_settling({.status = proto::Status::kPeerLost,
                    .text = "lost " + world_.settings().labels.format(absent),
                    .ranks = absent});

  const auto furthest = std::ranges::max_element(ballots, {}, &Ballot::collected);
  uint64_t first = furthest->collected;
  for (const Ballot& ballot : ballots) {
    if (ballot.is_cast && !ballot.is_stuck) first = std::min(first, ballot.collected);
  }
  // Until a rank is absent, the one that seemed lost may yet go on with its pieces.
  if (!absent.empty() && first < furthest->collected) {
    fetch_ = {first, furthest->collected, static_cast<size_t>(furthest - ballots.begin())};
    return ask_for_piece();
  }
  has_settled_ = !absent.empty();
  if (std::ranges::any_of(
          ballots, [](const Ballot& ballot) { return ballot.is_cast && ballot.wish == Ballot::kNone; }))
    return;
  const std::lock_guard lock(mutex_);
  wanted_.reset();
  ballots_ = ballots;
  changed_.notify_all();
}

void TeamCouncil::ask_for_piece() {
  if (&rounds_ == &on_host_) return;  // the segment has all that any rank has collected
  std::vector<uint64_t> words(kPieceWords + 1);
  if (fetch_->holder == world_.settings().rank) {
    const std::span<const std::byte> result = pipeline_.result_of(fetch_->piece);
    std::memcpy(words.data(), result.data(), result.size());
    words.back() = 1;
  }
  world_.call_queue().begin_sum(std::move(words));
}

bool TeamCouncil::take_piece() {
  const bool travels = &rounds_ != &on_host_;
  const std::optional<std::vector<uint64_t>> words = travels ? world_.call_queue().take_sum() : std::nullopt;
  if (travels && !words) return false;
  const bool has_lost_holder = words && words->back() == 0;
  if (!has_lost_holder && !is_stuck_ && pipeline_.collected() == fetch_->piece)
    is_stuck_ = !pipeline_.recover(words ? reinterpret_cast<const std::byte*>(words->data()) : nullptr);
  if (has_lost_holder || ++fetch_->piece == fetch_->end) {
    fetch_.reset();
  } else {
    ask_for_piece();
  }
  return true;
}

}  // namespace allsum::client
