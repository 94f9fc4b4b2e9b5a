#pragma once

#include <array>
#include <atomic>
#include <span>

#include "client/lib/boundary.hpp"
#include "client/lib/core/council.hpp"
#include "common/host/alive_flag.hpp"
#include "common/host/bell.hpp"
#include "common/host/shared_memory.hpp"
#include "proto/chunk.hpp"

namespace allsum::client {

// The memory that one communicator's ranks on one host share: each rank's state, a ring of inputs for each
// rank, and one ring of results. See PiecePipeline.
class Segment {
 public:
  // Large enough that a piece gives each of 20 reducers a chunk of good size.
  static constexpr size_t kPieceBytes = 512 << 10;
  // A result stays while the pool works on it, so this bounds what a host has in flight: 5 ms at 100 Gbit/s.
  static constexpr size_t kInFlight = 128;
  // A piece comes back only once every rank has collected the one kInFlight before it. So with twice as many
  // slots, a host still has every result that a rank on another may lack when its carrier is lost.
  static constexpr size_t kResults = 2 * kInFlight;

  // Starts as zero bytes. Only its own rank writes it, apart from `alive`, `bell`, `non_finite_*` and the
  // seal on `rounds`.
  struct alignas(64) RankState {
    host::AliveFlag alive;
    host::Bell bell;
    std::atomic<uint64_t> beats;  // grows while the rank's thread runs
    // The pieces before these are done.
    std::atomic<uint64_t> staged;
    std::atomic<uint64_t> carried;
    std::atomic<uint64_t> collected;
    std::atomic<bool> needs_room;  // in one of the rings
    // Calls.
    std::atomic<uint64_t> announced;
    std::atomic<uint64_t> finished;
    std::array<proto::Call, kInFlight> calls;  // the latest that it has announced
    std::array<std::atomic<Time>, kInFlight> announced_at;
    // When a carrier found NaN or Inf in its input, until it has taken note. The lowest bit: in all inputs.
    std::atomic<uint64_t> non_finite_us;
    std::atomic<uint64_t> non_finite_call;
    std::atomic<bool> has_left;
    FailureRecord farewell;  // what the others fail with, once `has_left` is set
    bool goes_on;            // as in Roster, by then
    // For the HostCouncil.
    std::atomic<uint64_t> rounds;   // in which it has cast a ballot
    std::array<Ballot, 2> ballots;  // of the latest two
  };
  // In `rounds`: the others have given the rank up, and it casts no more.
  static constexpr uint64_t kSealed = uint64_t{1} << 63;

  static size_t bytes_for(size_t ranks, size_t rails) {
    return states_bytes(ranks) + (kResults + ranks * inputs_for(rails)) * kPieceBytes;
  }

  // A job on one host has no carrier to lose, and leaves half of the results' slots untouched.
  Segment(const net::Fd& memory, size_t ranks, size_t rails, bool is_whole_job)
      : memory_(host::map_memory(memory, bytes_for(ranks, rails))),
        states_(reinterpret_cast<RankState*>(memory_.get() + sizeof(Common)), ranks),
        inputs_(inputs_for(rails)),
        results_(is_whole_job ? kInFlight : kResults) {}

  // By local rank.
  std::span<RankState> states() const { return states_; }
  // The length of a rank's ring of inputs.
  size_t inputs() const { return inputs_; }
  std::byte* input(size_t local_rank, uint64_t piece) const {
    return slot(kResults + local_rank * inputs_ + piece % inputs_);
  }
  std::byte* result(uint64_t piece) const { return slot(piece % results_); }

  bool is_ready(uint64_t piece) const { return common().ready[piece % results_] == piece + 1; }
  void mark_ready(uint64_t piece) const { common().ready[piece % results_] = piece + 1; }
  // See RailSettings.
  std::atomic<uint16_t>& capacity() const { return common().capacity; }

 private:
  struct alignas(64) Common {
    std::array<std::atomic<uint64_t>, kResults> ready;  // the piece after the one that each result holds
    std::atomic<uint16_t> capacity;
  };

  // All carriers fold at once, while the next pieces are staged.
  static size_t inputs_for(size_t rails) { return 2 * rails; }
  static size_t states_bytes(size_t ranks) {
    return (sizeof(Common) + ranks * sizeof(RankState) + 4095) / 4096 * 4096;
  }
  std::byte* slot(size_t index) const {
    return memory_.get() + states_bytes(states_.size()) + index * kPieceBytes;
  }
  Common& common() const { return *reinterpret_cast<Common*>(memory_.get()); }

  host::Mapping memory_;
  std::span<RankState> states_;
  size_t inputs_;
  size_t results_;
};

}  // namespace allsum::client
