#include "client/lib/core/council.hpp"

#include <algorithm>
#include <array>

namespace allsum::client {
namespace {

constexpr size_t kBallotWords = 4;

}  // namespace

void PoolCouncil::cast(Ballot ballot) {
  if (ballot.wish != Ballot::kNone) roster_.set_goes_on(ballot.has_started);
  std::vector<uint64_t> words(settings_.world_size * kBallotWords);
  const uint64_t flags =
      1U | uint32_t{ballot.wish} << 1 | uint32_t{ballot.has_started} << 3 | uint32_t{ballot.is_stuck} << 4;
  std::ranges::copy(std::array{flags | uint64_t{ballot.joining} << 32, ballot.finished_calls,
                               ballot.collected, ballot.nonce},
                    &words[settings_.rank * kBallotWords]);
  call_queue_.begin_sum(std::move(words));
}

std::optional<Ballots> PoolCouncil::take_ballots() {
  const std::optional<std::vector<uint64_t>> sum = call_queue_.take_sum();
  if (!sum) return std::nullopt;
  Ballots ballots;
  for (size_t rank = 0; rank < settings_.world_size; ++rank) {
    const uint64_t* words = &(*sum)[rank * kBallotWords];
    ballots.push_back({.is_cast = (words[0] & 1) != 0,
                       .wish = static_cast<Ballot::Wish>(words[0] >> 1 & 3),
                       .has_started = (words[0] >> 3 & 1) != 0,
                       .is_stuck = (words[0] >> 4 & 1) != 0,
                       .joining = static_cast<uint32_t>(words[0] >> 32),
                       .finished_calls = words[1],
                       .collected = words[2],
                       .nonce = words[3]});
  }
  return ballots;
}

}  // namespace allsum::client
