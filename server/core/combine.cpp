#include "server/core/combine.hpp"

#include <algorithm>
#include <array>
#include <cstring>

#include "common/base/text.hpp"
#include "common/reduce/reduce.hpp"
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
  if (part.state() != ChunkReader::State::kReady || ends_lane(header)) return false;
  return (header.form != Form::kNone) == proto::contributes(header.call, rank);
}

// The ranks that sent the same header.
struct Camp {
  ChunkHeader header;
  std::vector<uint16_t> ranks;
};

bool read_alike(const proto::Call& one, const proto::Call& other) {
  return one.number == other.number && proto::describe(one) == proto::describe(other);
}

std::string describe_piece(const ChunkHeader& header) {
  const proto::Kind kind = header.call.kind;
  const bool has_parts = kind == proto::Kind::kReduceScatter || kind == proto::Kind::kAllGather;
  return cat("chunk ", header.chunk, " (", size_t{header.bytes}, " bytes",
             has_parts ? cat(" of rank ", header.call.root, "'s part)") : ")");
}

std::string describe_disagreement(std::span<const ChunkReader> parts) {
  constexpr size_t kMostCamps = 6;
  std::vector<Camp> camps;
  for (size_t rank = 0; rank < parts.size(); ++rank) {
    if (!is_legal(parts[rank], rank)) return cat("rank ", rank, " sent a malformed chunk");
    const ChunkHeader& header = parts[rank].header();
    const auto camp =
        std::ranges::find_if(camps, [&](const Camp& c) { return same_chunk(c.header, header); });
    if (camp != camps.end()) {
      camp->ranks.push_back(static_cast<uint16_t>(rank));
    } else if (camps.size() < kMostCamps) {
      camps.push_back({header, {static_cast<uint16_t>(rank)}});
    }
  }
  uint64_t earliest = UINT64_MAX;
  for (const Camp& camp : camps) earliest = std::min(earliest, camp.header.call.number);
  std::string text = cat("the ranks disagree on call ", earliest);
  for (const Camp& camp : camps) {
    const proto::Call& call = camp.header.call;
    text += cat(&camp == camps.data() ? ": " : "; ", format_ranks(camp.ranks), " asked for ",
                proto::describe(call));
    if (call.number != earliest) text += cat(" in call ", call.number);
    if (std::ranges::count_if(camps, [&](const Camp& c) { return read_alike(c.header.call, call); }) > 1)
      text += " and sent " + describe_piece(camp.header);
  }
  return text;
}

ChunkHeader fault(std::span<const ChunkReader> parts, std::byte* out) {
  const std::string text = describe_disagreement(parts).substr(0, proto::kMaxText);
  std::ranges::copy(std::as_bytes(std::span(text)), out);
  return {.bytes = static_cast<uint32_t>(text.size()), .form = Form::kFault};
}

}  // namespace

ChunkHeader Combiner::combine(std::span<const ChunkReader> parts, std::byte* out) {
  const auto damaged = std::ranges::find(parts, ChunkReader::State::kDamaged, &ChunkReader::state);
  if (damaged != parts.end())
    return {.call = {.root = static_cast<uint16_t>(damaged - parts.begin())}, .form = Form::kDamage};

  ChunkHeader result = parts[0].header();
  const ChunkReader* finished = nullptr;
  for (size_t rank = 0; rank < parts.size(); ++rank) {
    const ChunkReader& part = parts[rank];
    if (!is_legal(part, rank) || !same_chunk(part.header(), result)) return fault(parts, out);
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

// Dense chunks are one run. Where no rank has a block, every operator gives zero bits again.
uint32_t Combiner::fold(std::span<const ChunkReader> parts, std::byte* out) {
  const ChunkHeader& header = parts[0].header();
  uint32_t present = 0;
  uint32_t edges = 0;
  for (size_t rank = 0; rank < parts.size(); ++rank) {
    present |= parts[rank].header().blocks;
    edges |= proto::edges_of(parts[rank].header().blocks);
    cursors_[rank] = parts[rank].payload();
  }
  proto::for_each_run(header.bytes, edges, [&](uint32_t block, size_t /*offset*/, size_t bytes) {
    if ((present & block) == 0) return;
    for (size_t rank = 0; rank < parts.size(); ++rank) {
      const bool sent = (parts[rank].header().blocks & block) != 0;
      inputs_[rank] = sent ? cursors_[rank] : zeros.data();
      if (sent) cursors_[rank] += bytes;
    }
    reduce::fold(header.call.wire, header.call.op, inputs_, out, bytes / size_of(header.call.wire));
    out += bytes;
  });
  return present;
}

}  // namespace allsum::server
