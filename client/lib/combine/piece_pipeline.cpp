#include "client/lib/combine/piece_pipeline.hpp"

#include <algorithm>
#include <cstring>

#include "common/reduce/reduce.hpp"
#include "proto/codec.hpp"

namespace allsum::client {
namespace {

using proto::Call;
using proto::Kind;
using proto::Op;

// An average is a sum that is divided once, at the end. But a narrow float's sum could overflow where its
// average would not, so that is divided on each host before it travels.
bool divides_early(const Call& call) {
  const bool is_narrow = call.dtype >= proto::Dtype::kFloat16 && size_of(call.dtype) <= 2;
  return call.op == Op::kAvg && (is_narrow || call.wire != proto::Wire::kExact);
}
bool divides_late(const Call& call) { return call.op == Op::kAvg && !divides_early(call); }

// What a rail does with a piece of `count` elements.
Call call_on_rail(const Call& piece, size_t count, const host::HostMap& map) {
  const Kind rooted = reduces(piece.kind) ? Kind::kReduce : Kind::kBroadcast;
  const bool sums = piece.op == Op::kAvg && !(divides_early(piece) && map.has_equal_hosts());
  return {.count = count,
          .root = static_cast<uint16_t>(map.position_of(piece.root).host),
          .kind = piece.kind == Kind::kAllReduce ? Kind::kAllReduce : rooted,
          .dtype = piece.dtype,
          .wire = piece.wire,
          .op = sums ? Op::kSum : piece.op};
}

}  // namespace

PiecePipeline::PiecePipeline(const Team& team, Rails& rails, CallQueue* world, const CoreSettings& settings)
    : team_(team),
      segment_(team.segment),
      mine_(team.mine()),
      rails_(rails),
      world_(world),
      settings_(settings),
      inputs_(team.ranks().size()) {}

void PiecePipeline::add(const Call& call, const void* in, void* out) {
  Call at_full_width = call;
  at_full_width.wire = proto::Wire::kExact;
  const proto::CallLayout layout(at_full_width, settings_.world_size, team_.rails, Segment::kPieceBytes);
  calls_.push_back({call, layout, static_cast<const std::byte*>(in), static_cast<std::byte*>(out), posted_,
                    posted_ + layout.chunks()});
  posted_ += layout.chunks();
  if (world_ == nullptr && !call_on_host_) call_on_host_.emplace();
}

bool PiecePipeline::advance() {
  const std::array moves = {stage(), carry(), take_returned(), collect()};
  return std::ranges::find(moves, true) != moves.end();
}

PiecePipeline::Piece PiecePipeline::piece_at(uint64_t number) const {
  const PostedCall& posted = *std::ranges::upper_bound(calls_, number, {}, &PostedCall::end_piece);
  const proto::CallLayout::Extent extent = posted.layout.extent(number - posted.first_piece);
  Piece piece{posted.call, extent.count, nullptr, nullptr};
  Call& call = piece.call;
  call.root = extent.root;
  if (piece.count == 0) return piece;
  if (proto::contributes(call, settings_.rank)) piece.in = posted.in + extent.input_byte(call);
  if (proto::has_output(call, settings_.rank)) piece.out = posted.out + extent.output_byte(call);
  return piece;
}

uint64_t PiecePipeline::least(std::atomic<uint64_t> State::* count) const {
  uint64_t lowest = UINT64_MAX;
  for (const State& state : segment_.states()) lowest = std::min(lowest, (state.*count).load());
  return lowest;
}

bool PiecePipeline::has_room(uint64_t number, bool needs_input) {
  const auto fits = [&] {
    return number < least(&State::collected) + Segment::kInFlight &&
           (!needs_input || number < least(&State::carried) + segment_.inputs());
  };
  if (fits()) {
    if (mine_.needs_room) mine_.needs_room = false;
    return true;
  }
  // A rank that made room just before the flag was set has not rung.
  mine_.needs_room = true;
  return fits();
}

void PiecePipeline::offer_room() {
  for (State& state : segment_.states()) {
    if (state.needs_room) state.bell.ring();
  }
}

bool PiecePipeline::stage() {
  const uint64_t number = mine_.staged;
  if (number == posted_) return false;
  const Piece piece = piece_at(number);
  // A carrier folds its own input straight from the user's buffer.
  const bool needs_input = piece.in != nullptr && reduces(piece.call.kind) && !is_mine(number);
  if (!has_room(number, needs_input)) return false;
  if (piece.call.number > mine_.announced) announce(calls_[piece.call.number - finished_ - 1].call);
  if (needs_input) std::memcpy(segment_.input(team_.local_rank(), number), piece.in, piece.bytes());
  if (piece.in != nullptr && !reduces(piece.call.kind))
    std::memcpy(segment_.result(number), piece.in, piece.bytes());
  mine_.staged = number + 1;
  if (least(&State::staged) > number) segment_.states()[team_.carrier_of(number % team_.rails)].bell.ring();
  return true;
}

// A call has at least one piece, so there is room for it among `calls` if there is for that piece.
void PiecePipeline::announce(const Call& call) {
  mine_.calls[call.number % mine_.calls.size()] = call;
  observe_arrival(team_, call.number);
  mine_.announced = call.number;
  if (world_ != nullptr) world_->post(call, nullptr, nullptr);
}

bool PiecePipeline::carry() {
  const uint64_t first = mine_.carried;
  uint64_t number = first;
  while (number < mine_.staged && !is_mine(number)) ++number;
  if (number < least(&State::staged)) {
    const Piece piece = piece_at(number);
    if (piece.count > 0 && reduces(piece.call.kind)) fold(number, piece);
    if (piece.count > 0 && world_ != nullptr) {
      rails_.post(number, call_on_rail(piece.call, piece.count, team_.map), segment_.result(number));
    } else {
      mark_ready(number);
    }
    ++number;
  }
  if (number == first) return false;
  mine_.carried = number;
  offer_room();
  return true;
}

void PiecePipeline::fold(uint64_t number, const Piece& piece) {
  for (size_t rank = 0; rank < inputs_.size(); ++rank) inputs_[rank] = segment_.input(rank, number);
  inputs_[team_.local_rank()] = piece.in;
  const Call& call = piece.call;
  std::byte* result = segment_.result(number);
  if (divides_early(call) && !team_.map.has_equal_hosts()) {
    reduce::divide_sum(call.dtype, inputs_, settings_.world_size, result, piece.count);
  } else {
    reduce::fold(call.dtype, divides_late(call) && world_ != nullptr ? Op::kSum : call.op, inputs_, result,
                 piece.count);
  }
  observe_fold(team_, call, inputs_, result, piece.bytes());
}

void PiecePipeline::mark_ready(uint64_t number) {
  segment_.mark_ready(number);
  for (State& state : segment_.states()) state.bell.ring();
}

bool PiecePipeline::take_returned() {
  const std::optional<uint64_t> number = rails_.take_returned();
  if (number) mark_ready(*number);
  return number.has_value();
}

bool PiecePipeline::is_matched(const Call& call) const {
  if (world_ != nullptr) return world_->finished_calls() >= call.number;
  return std::ranges::all_of(segment_.states(), [&](const State& state) {
    return state.announced >= call.number && state.calls[call.number % state.calls.size()] == call;
  });
}

bool PiecePipeline::collect() {
  const uint64_t number = mine_.collected;
  if (number == mine_.staged || !segment_.is_ready(number)) return false;
  const PostedCall& posted = calls_.front();
  if (number == posted.first_piece && !is_matched(posted.call)) return false;
  take_result(segment_.result(number));
  return true;
}

bool PiecePipeline::recover(const std::byte* theirs) {
  const uint64_t number = mine_.collected;
  if (number >= mine_.staged) return false;
  const Piece piece = piece_at(number);
  const std::byte* result = segment_.is_ready(number) ? segment_.result(number) : theirs;
  // Only the root's host gets the result of a reduce.
  const bool is_theirs_whole =
      theirs != nullptr && (piece.call.kind == Kind::kAllReduce || !reduces(piece.call.kind));
  if (piece.out != nullptr && !segment_.is_ready(number) && !is_theirs_whole) return false;
  take_result(result);
  return true;
}

void PiecePipeline::take_result(const std::byte* result) {
  const uint64_t number = mine_.collected;
  const Piece piece = piece_at(number);
  collected_bytes_[number % collected_bytes_.size()] = piece.bytes();
  if (piece.out != nullptr && divides_late(piece.call) && world_ != nullptr) {
    reduce::divide_sum(piece.call.dtype, {&result, 1}, settings_.world_size, piece.out, piece.count);
  } else if (piece.out != nullptr && (reduces(piece.call.kind) || piece.out != piece.in)) {
    // A copy onto itself is left out, since a broadcast's root may have read-only memory.
    std::memcpy(piece.out, result, piece.bytes());
  }
  mine_.collected = number + 1;
  offer_room();
  if (number + 1 < calls_.front().end_piece) return;
  calls_.pop_front();
  if (calls_.empty()) call_on_host_.reset();
  collect_observations(team_);
  mine_.finished = ++finished_;
}

std::optional<proto::Failure> PiecePipeline::mismatch() const {
  // Once its first piece is collected the call has matched, and the others may be announcing over it.
  if (world_ != nullptr || calls_.empty() || mine_.collected > calls_.front().first_piece ||
      least(&State::announced) <= finished_ || is_matched(calls_.front().call)) {
    return std::nullopt;
  }
  proto::Disagreement disagreement;
  uint16_t rank = 0;
  for (const State& state : segment_.states())
    disagreement.add(rank++, {.call = state.calls[(finished_ + 1) % state.calls.size()]});
  return proto::explain_fault(proto::encode_fault(disagreement), settings_.world_size, settings_.labels);
}

}  // namespace allsum::client
