// How a job's ranks get from one generation to the next. Like Membership these do no I/O, so that the
// simulator runs them.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "client/lib/core/council.hpp"

namespace allsum::client {

// One rank's place in a generation that is to form. Members come first, in their old order.
struct Seat {
  std::string job;
  uint32_t generation = 0;
  uint64_t attempt = 0;
  uint16_t rank = 0;
  uint16_t world_size = 0;
  proto::Ranks members;  // by their ranks in the last generation; a joiner knows only how many there are
  std::vector<uint64_t> invited;  // as in CoreSettings

  // Turns the settings of the last generation, or of the job in which a joiner waits, into this one's.
  void apply_to(CoreSettings& settings) const;
};

// What has changed from the last generation.
struct Change {
  proto::Ranks gone;       // by their ranks there
  uint16_t joined = 0;     // the last ranks of this one
  uint64_t last_call = 0;  // of those that every member finished there
  bool operator==(const Change&) const = default;
};

// The generation that is forming, as the runtime and the simulator each make it.
class NextGeneration {
 public:
  virtual ~NextGeneration() = default;

  virtual void form(const Seat& seat) = 0;
  // kInProgress, kOk, or why it has not started on this rank.
  virtual proto::Failure outcome() = 0;
  // Once it has started.
  virtual Council& council() = 0;
  // `goes_on` is as in Roster.
  virtual void abandon(bool goes_on) = 0;
};

// A member's part. The last generation decides, since it alone can tell a late rank from a lost one:
//
//   proposing   a round shows who stays, and how many joiners the lowest of those invites
//   forming     these meet in a new job
//   voting      a round shows whether that has started on every member. If not, they propose again
//   welcoming   if there are joiners, a round of the new job shows them that every member has moved
//
// All survivors see the same rounds, so they all move or none does.
class Regrouping {
 public:
  enum class Result { kUnchanged, kLeft, kMoved, kFailed };

  // `door` lists the parties that wait to join, and may be null. `nonce` is random.
  Regrouping(const CoreSettings& settings, Council& council, Roster* door, NextGeneration& next,
             Ballot::Wish wish, uint64_t finished_calls, uint64_t nonce);

  // To be called until it gives a result. After kMoved, close the last generation.
  std::optional<Result> advance();
  // The one whose round it waits for; null while it waits for the next generation to start.
  Council* awaited() const;

  const Change& change() const { return change_; }            // of the generation that forms
  const proto::Failure& failure() const { return failure_; }  // after kFailed

 private:
  enum class Phase { kProposing, kForming, kVoting, kWelcoming };

  void propose();
  std::optional<Result> on_proposals(const Ballots& ballots);
  void invite();
  void check_next();
  std::optional<Result> on_votes(const Ballots& ballots);
  void abandon();

  const CoreSettings& settings_;
  Council& council_;
  Roster* door_;
  NextGeneration& next_;
  Ballot ballot_;
  Phase phase_ = Phase::kProposing;
  std::vector<proto::Joiner> joiners_;  // those that this rank has proposed
  Seat seat_;
  bool holds_next_ = false;
  int barren_attempts_ = 0;  // that failed with no member lost
  Change change_;
  proto::Failure failure_;
};

// A joiner's part, from its invitation on. It counts as a rank only once every member has moved: before that,
// joiners could make a majority of members that the others have given up.
class Joining {
 public:
  Joining(const proto::Invitation& invitation, uint16_t rank_in_party, NextGeneration& next);

  // To be called until it gives kOk, or why this rank has not been taken in.
  std::optional<proto::Failure> advance();
  bool waits_for_round() const { return has_cast_; }
  Change change() const { return {.joined = static_cast<uint16_t>(seat_.world_size - seat_.members.size())}; }

 private:
  std::optional<proto::Failure> outcome();

  NextGeneration& next_;
  Seat seat_;
  bool has_cast_ = false;
};

}  // namespace allsum::client
