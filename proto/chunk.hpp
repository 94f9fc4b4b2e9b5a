// The one frame that lanes carry, in both directions: a chunk's header, then its payload.
#pragma once

#include <bit>
#include <cstddef>
#include <cstdint>
#include <string>
#include <type_traits>

#include "proto/blocks.hpp"
#include "proto/ranks.hpp"
#include "proto/wire.hpp"

namespace allsum::proto {

static_assert(std::endian::native == std::endian::little, "headers and payloads cross the wire as they are");

enum class Form : uint8_t {
  kNone,    // no payload: this rank gives or gets nothing here
  kInput,   // a rank's own values
  kResult,  // the result; from a worker, one that it replays for a slower rank
  kFault,   // from a reducer, in place of a result: `bytes` bytes that encode a Disagreement
  kDamage,  // from a reducer, in place of a result: the frame of rank `call.root` had a bad checksum
  kFence,   // what follows belongs to the view whose epoch is in `chunk`. The reducer sends it back
  kPlan     // from rank 0, and passed on to all: `bytes` bytes that encode the Plan from `chunk` on
};

// What all ranks must agree on. Every chunk carries it, so no part of a mismatched call is ever summed.
struct Call {
  uint64_t number = 0;
  uint64_t count = 0;
  uint16_t root = 0;  // in a chunk of a reduce-scatter or all-gather, the rank whose part it is
  Kind kind = Kind::kAllReduce;
  Dtype dtype = Dtype::kInt8;
  Wire wire = Wire::kExact;
  Op op = Op::kSum;
  uint16_t reserved = 0;

  constexpr WireFormat format() const { return {wire, dtype}; }
  bool operator==(const Call&) const = default;
};

struct ChunkHeader {
  uint64_t chunk = 0;  // numbered across all calls of a communicator
  Call call;
  uint32_t bytes : 24 = 0;  // of the whole chunk, zero blocks included
  Form form : 8 = Form::kNone;
  uint32_t blocks = 0;  // those that the payload holds
  uint32_t payload_checksum = 0;
  // Of all the fields above. The header has its own checksum so that a reader can trust the payload's length
  // before the payload has come.
  uint32_t header_checksum = 0;

  bool operator==(const ChunkHeader&) const = default;
};

inline constexpr size_t kHeaderBytes = 48;
static_assert(sizeof(ChunkHeader) == kHeaderBytes && std::is_trivially_copyable_v<ChunkHeader>);

// The other forms have no call, and go to every rank alike.
constexpr bool is_chunk(const ChunkHeader& header) { return header.form <= Form::kResult; }

constexpr Blocks blocks_of(const ChunkHeader& header) { return {header.call.format(), header.bytes}; }

constexpr size_t payload_bytes(const ChunkHeader& header) {
  return is_chunk(header) ? blocks_of(header).packed_bytes(header.blocks) : header.bytes;
}

constexpr bool same_chunk(const ChunkHeader& one, const ChunkHeader& other) {
  return one.chunk == other.chunk && one.call == other.call && one.bytes == other.bytes;
}

// Every collective is a choice of who contributes to a chunk and who receives it.
constexpr bool contributes(const Call& call, size_t rank) {
  return reduces(call.kind) || (call.kind != Kind::kBarrier && rank == call.root);
}

constexpr bool receives(const Call& call, size_t rank) {
  if (call.kind == Kind::kAllReduce) return true;
  return call.kind != Kind::kBarrier && (rank == call.root) == reduces(call.kind);
}

// The root of a broadcast or all-gather receives nothing, but its own part belongs in its output.
constexpr bool has_output(const Call& call, size_t rank) {
  return receives(call, rank) || !reduces(call.kind);
}

// Sets both checksums, once all else is final.
void seal(ChunkHeader& header, const std::byte* payload);
// For a reader that trusts payloads.
void seal_header(ChunkHeader& header);
uint32_t header_checksum_of(const ChunkHeader& header);

// Whether a header from the network is safe to act on.
bool is_well_formed(const ChunkHeader& header, size_t world_size, size_t chunk_bytes);

// "all-reduce (sum) of 1000 float32"
std::string describe(const Call& call, const RankLabels& labels = {});

}  // namespace allsum::proto
