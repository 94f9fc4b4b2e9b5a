#include "proto/chunk.hpp"

#include "common/base/text.hpp"
#include "proto/checksum.hpp"
#include "proto/limits.hpp"

namespace allsum::proto {

void seal(ChunkHeader& header, const std::byte* payload) {
  header.payload_checksum = checksum(payload, payload_bytes(header));
  seal_header(header);
}

void seal_header(ChunkHeader& header) { header.header_checksum = header_checksum_of(header); }

uint32_t header_checksum_of(const ChunkHeader& header) {
  return checksum(&header, kHeaderBytes - sizeof header.header_checksum);
}

bool is_well_formed(const ChunkHeader& header, size_t world_size, size_t chunk_bytes) {
  if (header.form == Form::kFault || header.form == Form::kPlan) return header.bytes <= kMaxText;
  if (!is_chunk(header)) return header.form <= Form::kFence && header.bytes == 0;
  const Call& call = header.call;
  if (!is_valid(call.kind) || !is_valid(call.dtype) || !is_valid(call.wire) || !is_valid(call.op) ||
      !carries(call.wire, call.kind, call.dtype, call.op) || call.root >= world_size || call.reserved != 0) {
    return false;
  }
  if (header.bytes > chunk_bytes || header.bytes % call.format().group_bytes() != 0) return false;
  return (header.blocks & ~(header.form == Form::kNone ? 0 : blocks_of(header).all())) == 0;
}

std::string describe(const Call& call, const RankLabels& labels) {
  std::string text(name_of(call.kind));
  if (call.kind == Kind::kBarrier) return text;
  if (reduces(call.kind)) text += cat(" (", name_of(call.op), ")");
  text += cat(" of ", call.count, " ", name_of(call.dtype));
  if (call.wire != Wire::kExact) text += cat(" sent as ", name_of(call.wire));
  if (has_root(call.kind)) text += cat(" with root ", labels.of(call.root));
  return text;
}

}  // namespace allsum::proto
