#pragma once

#include <condition_variable>
#include <mutex>

#include "client/lib/combine/host_council.hpp"
#include "client/lib/combine/piece_pipeline.hpp"

namespace allsum::client {

// The Council of ranks that combine, and how they settle their calls after a loss.
//
// A lost rank takes its rails with it, so its host may lack pieces that other hosts have collected. Every
// ballot therefore says how far its rank has collected. If they differ, the rank that is furthest passes the
// pieces between through the world, and the round is made again. A rank that only settles casts no wish, and
// such a round is made again too for those that have one.
//
// The Council's functions are for the user's thread, and the rest for the Combiner's.
class TeamCouncil final : public Council {
 public:
  TeamCouncil(const Team& team, PiecePipeline& pipeline, Communicator& world);

  void cast(Ballot ballot) override;
  std::optional<Ballots> take_ballots() override;
  void wait(Duration limit) override;
  proto::Ranks departed() override { return rounds_.departed(); }
  std::optional<proto::Failure> ending() override;
  // On one host.
  void exclude(const proto::Ranks& ranks) { on_host_.exclude(ranks); }

  // From now on the pipeline must not advance. After a close, it waits for another rank to begin.
  void begin_settling(const proto::Failure& loss);
  // False if there was nothing to do.
  bool advance();
  void let_go_of_buffers() { is_stuck_ = true; }
  void end(const proto::Failure& why);

  // A round may be the first to show a loss.
  bool is_settling() const { return loss_.has_value(); }
  const proto::Failure& loss() const { return loss_.value(); }
  bool has_settled() const { return has_settled_; }
  bool is_in_session() const { return is_in_round_ || fetch_; }
  // Why there can be no further round.
  std::optional<proto::Failure> why_over() { return rounds_.ending(); }

 private:
  struct Fetch {
    uint64_t piece;
    uint64_t end;
    size_t holder;
  };

  bool begin_round();
  void on_ballots(const Ballots& ballots);
  void ask_for_piece();
  bool take_piece();

  const Team& team_;
  PiecePipeline& pipeline_;
  Communicator& world_;
  HostCouncil on_host_{team_, world_.settings(), world_.roster()};
  Council& rounds_;

  std::optional<proto::Failure> loss_;
  bool is_in_round_ = false;
  std::optional<Fetch> fetch_;
  bool is_stuck_ = false;
  bool has_settled_ = false;

  std::mutex mutex_;
  std::condition_variable changed_;
  std::optional<Ballot> wanted_;  // until its round has ended
  std::optional<Ballots> ballots_;
  std::optional<proto::Failure> ending_;
};

}  // namespace allsum::client
