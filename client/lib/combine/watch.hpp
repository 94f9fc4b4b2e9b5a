#pragma once

#include <optional>
#include <vector>

#include "client/lib/combine/piece_pipeline.hpp"

namespace allsum::client {

// Decides when a combining rank must give up. A call goes on for as long as it can still finish, whatever has
// become of later ones. The world communicator sees every rank, so its account of a failure is preferred to a
// rail's, which sees only hosts. It belongs to the Combiner's thread.
class TeamWatch {
 public:
  // `world` is null if the job has one host.
  TeamWatch(const Team& team, const PiecePipeline& pipeline, const Rails& rails, const Outcomes* world,
            const CoreSettings& settings)
      : team_(team),
        pipeline_(pipeline),
        rails_(rails),
        world_(world),
        settings_(settings),
        pulses_(team.ranks().size()) {}

  // `has_moved` says that the pipeline has, since the last check. The failure holds only if it does not move
  // again.
  std::optional<proto::Failure> check(bool has_moved, Time now);
  // Whether all of `ranks` are on this host, and their processes have ended.
  bool have_died(const proto::Ranks& ranks) const;
  // For longer than the silence limit.
  proto::Ranks stopped_neighbours(Time now) const;

 private:
  struct Pulse {
    uint64_t beats = 0;
    Time changed_at{};
    bool is_gone = false;
    bool has_been_warned_of = false;
  };

  void take_pulses(Time now);
  std::optional<proto::Failure> lost_neighbour() const;
  std::optional<proto::Failure> excluded_neighbour() const;
  std::optional<proto::Failure> lost_rail(Time now);
  std::optional<proto::Failure> late_neighbour(Time now) const;
  proto::Ranks neighbours_where(const auto& holds) const;

  const Team& team_;
  const PiecePipeline& pipeline_;
  const Rails& rails_;
  const Outcomes* world_;
  const CoreSettings& settings_;
  std::vector<Pulse> pulses_;  // by local rank
  Time pulses_due_{};
  Time progress_at_{};
  bool was_idle_ = true;
  std::optional<Time> rail_lost_at_;
};

// A failure as it is kept in shared memory.
FailureRecord to_record(const proto::Failure& failure);

}  // namespace allsum::client
