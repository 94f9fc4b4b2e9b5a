#pragma once

#include <deque>

#include "client/lib/combine/host_observer.hpp"
#include "client/lib/combine/rails.hpp"
#include "proto/schedule.hpp"

namespace allsum::client {

// Moves this rank's calls through its host's Segment. Calls are cut into pieces, which are numbered across
// calls and go round the rails. Each piece takes these steps:
//
//   stage     every rank that contributes copies its input into the segment
//   carry     the rail's carrier folds the inputs in rank order, and gives that to the pool, in place
//   collect   every rank that receives copies the result out
//
// Nothing is collected until all ranks are known to have made the same call. Between hosts, each rank's
// marker on the world communicator shows that. It belongs to the Combiner's thread.
class PiecePipeline {
 public:
  // `world` is null if the job has one host.
  PiecePipeline(const Team& team, Rails& rails, CallQueue* world, const CoreSettings& settings);

  void add(const proto::Call& call, const void* in, void* out);
  // Takes each step at most once, so that none waits for long. False if there was nothing to do.
  bool advance();

  uint64_t finished_calls() const { return finished_; }
  // The first that has not finished; null if there is none.
  const proto::Call* oldest_call() const { return calls_.empty() ? nullptr : &calls_.front().call; }
  uint64_t end_of_oldest_call() const { return calls_.empty() ? 0 : calls_.front().end_piece; }
  // On one host: how the ranks disagree on the oldest call, if they do.
  std::optional<proto::Failure> mismatch() const;

  // ---- Once a rank is lost, in place of advance() ----

  uint64_t collected() const { return mine_.collected; }
  // The result of a piece that this rank has collected, and some survivor has not.
  std::span<const std::byte> result_of(uint64_t piece) const {
    return {segment_.result(piece), collected_bytes_[piece % collected_bytes_.size()]};
  }
  // Collects the next piece, which another rank has collected and has `theirs` for. False if neither that nor
  // this host's segment has what this rank needs.
  bool recover(const std::byte* theirs);

 private:
  using State = Segment::RankState;

  struct PostedCall {
    proto::Call call;
    proto::CallLayout layout;
    const std::byte* in;
    std::byte* out;
    uint64_t first_piece;
    uint64_t end_piece;
  };
  struct Piece {
    proto::Call call;  // with the piece's root
    size_t count;
    const std::byte* in;  // null unless this rank contributes
    std::byte* out;       // null unless it has a use for the result

    size_t bytes() const { return count * size_of(call.dtype); }
  };

  bool stage();
  bool carry();
  bool take_returned();
  bool collect();
  void take_result(const std::byte* result);

  Piece piece_at(uint64_t number) const;
  void announce(const proto::Call& call);
  bool is_matched(const proto::Call& call) const;
  void fold(uint64_t number, const Piece& piece);
  bool has_room(uint64_t number, bool needs_input);
  bool is_mine(uint64_t number) const { return team_.carrier_of(number % team_.rails) == team_.local_rank(); }
  uint64_t least(std::atomic<uint64_t> State::* count) const;
  void mark_ready(uint64_t number);
  void offer_room();

  const Team& team_;
  const Segment& segment_;
  State& mine_;
  Rails& rails_;
  CallQueue* world_;
  const CoreSettings& settings_;
  std::deque<PostedCall> calls_;  // not finished
  uint64_t posted_ = 0;           // pieces
  uint64_t finished_ = 0;         // calls
  std::optional<CallOnHost> call_on_host_;
  std::vector<const std::byte*> inputs_;
  std::array<size_t, Segment::kInFlight> collected_bytes_{};  // of the latest pieces
};

}  // namespace allsum::client
