// How the ranks that are left of a communicator decide things together.
#pragma once

#include <optional>
#include <vector>

#include "client/lib/core/roster.hpp"

namespace allsum::client {

// What one rank says in one round. It is all zeros for a rank that has departed without saying anything.
struct Ballot {
  enum Wish : uint8_t { kNone, kStay, kShrink, kLeave };

  bool is_cast = false;
  Wish wish = kNone;         // kNone if the rank only settles its calls
  bool has_started = false;  // the next generation, on this rank
  bool is_stuck = false;     // it lacks a piece that no other rank has
  uint32_t joining = 0;      // how many new ranks it would take in
  uint64_t finished_calls = 0;
  uint64_t collected = 0;  // pieces; see PiecePipeline
  uint64_t nonce = 0;
};
using Ballots = std::vector<Ballot>;  // by rank

// Rounds in which every rank that is left casts a ballot. All survivors get the same ballots in each round,
// whoever is lost during it.
class Council {
 public:
  virtual ~Council() = default;

  // Starts this rank's next round, once the last has ended and its calls have finished or failed. A ballot
  // with a wish also sets Roster::goes_on to `has_started`.
  virtual void cast(Ballot ballot) = 0;
  virtual std::optional<Ballots> take_ballots() = 0;
  // Until there may be ballots to take.
  virtual void wait(Duration limit) = 0;
  virtual proto::Ranks departed() = 0;
  // Why this rank is in no further round.
  virtual std::optional<proto::Failure> ending() = 0;
};

// Through a job's reducers. A round is a sum in which each rank fills its own part.
class PoolCouncil final : public Council {
 public:
  PoolCouncil(const CoreSettings& settings, CallQueue& call_queue, Roster& roster)
      : settings_(settings), call_queue_(call_queue), roster_(roster) {}

  void cast(Ballot ballot) override;
  std::optional<Ballots> take_ballots() override;
  void wait(Duration limit) override { call_queue_.wait_for_sum(limit); }
  proto::Ranks departed() override { return roster_.departed(); }
  std::optional<proto::Failure> ending() override { return roster_.ending(); }

 private:
  const CoreSettings& settings_;
  CallQueue& call_queue_;
  Roster& roster_;
};

}  // namespace allsum::client
