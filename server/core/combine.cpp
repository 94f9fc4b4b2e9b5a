#include "server/core/combine.hpp"

#include <algorithm>
#include <array>
#include <cstring>

#include "common/reduce/wire_codec.hpp"
#include "proto/codec.hpp"
#include "proto/limits.hpp"

namespace allsum::server {
namespace {

using proto::ChunkHeader;
using proto::ChunkReader;
using proto::Form;

// Stands in for the blocks that a rank left out. Not const, so that it takes no room in the program's file.
std::array<std::byte, proto::kMaxChunkBytes> zeros;

bool is_legal(const ChunkReader& part, size_t rank) {
  const ChunkHeader& header = part.header();
  if (part.state() != ChunkReader::State::kReady || !is_chunk(header)) return false;
  return (header.form != Form::kNone) == proto::contributes(header.call, rank);
}

ChunkHeader fault(std::span<const ChunkReader> parts, const proto::Ranks& ranks, std::byte* out) {
  proto::Disagreement disagreement;
  for (const uint16_t rank : ranks) {
    if (is_legal(parts[rank], rank)) {
      disagreement.add(rank, parts[rank].header());
    } else {
      disagreement.malformed.push_back(rank);
    }
  }
  const std::vector<std::byte> payload = proto::encode_fault(std::move(disagreement));
  std::ranges::copy(payload, out);
  return {.bytes = static_cast<uint32_t>(payload.size()), .form = Form::kFault};
}

}  // namespace

ChunkHeader Combiner::combine(std::span<const ChunkReader> parts, std::byte* out) {
  const auto damaged = std::ranges::find(parts, ChunkReader::State::kDamaged, &ChunkReader::state);
  if (damaged != parts.end())
    return {.call = {.root = static_cast<uint16_t>(damaged - parts.begin())}, .form = Form::kDamage};

  ChunkHeader result = parts[ranks_[0]].header();
  const ChunkReader* finished = nullptr;
  for (const uint16_t rank : ranks_) {
    const ChunkReader& part = parts[rank];
    if (!is_legal(part, rank) || !same_chunk(part.header(), result)) return fault(parts, ranks_, out);
    // A sum that some rank holds is passed on and never computed again: that rank's input may be gone, and
    // all ranks must get the same bits.
    const Form form = part.header().form;
    if (form == Form::kResult || (form == Form::kInput && !reduces(result.call.kind))) finished = &part;
  }
  result.form = Form::kResult;
  if (finished != nullptr) {
    result.blocks = finished->header().blocks;
    std::memcpy(out, finished->payload(), payload_bytes(result));
  } else {
    result.blocks = fold(parts, out);
  }
  return result;
}

// Folds each run of blocks that the same ranks have sent; a dense chunk is one run. A block that no rank sent
// is left out of the result, since every operator maps zeros to zero.
uint32_t Combiner::fold(std::span<const ChunkReader> parts, std::byte* out) {
  const ChunkHeader& header = parts[ranks_[0]].header();
  uint32_t present = 0;
  uint32_t edges = 0;
  for (size_t i = 0; i < ranks_.size(); ++i) {
    const ChunkReader& part = parts[ranks_[i]];
    present |= part.header().blocks;
    edges |= proto::edges_of(part.header().blocks);
    cursors_[i] = part.payload();
  }
  blocks_of(header).for_each_run(edges, [&](uint32_t block, size_t /*offset*/, size_t bytes) {
    if ((present & block) == 0) return;
    for (size_t i = 0; i < ranks_.size(); ++i) {
      const bool sent = (parts[ranks_[i]].header().blocks & block) != 0;
      inputs_[i] = sent ? cursors_[i] : zeros.data();
      if (sent) cursors_[i] += bytes;
    }
    reduce::fold(header.call.format(), header.call.op, inputs_, out, bytes);
    out += bytes;
  });
  return present;
}

}  // namespace allsum::server
