#pragma once

#include "client/lib/combine/team.hpp"

namespace allsum::client {

// The Council of a job on one host, in its Segment. A ballot that is there stays, and a rank that is gone or
// sealed casts none, so all ranks read the same without any message. It needs no reducer.
class HostCouncil final : public Council {
 public:
  HostCouncil(const Team& team, const CoreSettings& settings, Roster& roster)
      : team_(team), settings_(settings), roster_(roster) {}

  void cast(Ballot ballot) override;
  std::optional<Ballots> take_ballots() override;
  void wait(Duration limit) override { team_.mine().bell.wait(limit); }
  std::optional<proto::Failure> ending() override { return ending_; }
  // Whether another rank has begun a round that this one has not.
  bool is_convened() const;

  // These two are for any thread.
  proto::Ranks departed() override;
  void exclude(const proto::Ranks& ranks);

 private:
  void ring_all() const;

  const Team& team_;
  const CoreSettings& settings_;
  Roster& roster_;
  uint64_t round_ = 0;
  AwakeTime awake_;
  Time cast_at_{};
  std::optional<proto::Failure> ending_;
};

}  // namespace allsum::client
