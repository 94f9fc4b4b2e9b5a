#include "client/core/payload.hpp"

#include <cstring>

#include "common/reduce/reduce.hpp"

namespace allsum::client {
namespace {

// A word from every 2 KiB, so that no longer run of zeros is missed. On dense data a look at each block
// would cost four times the cache misses, and 2% of the call.
bool looks_dense(const std::byte* input, size_t bytes) {
  constexpr size_t kStride = 2048;
  bool dense = bytes >= 2 * kStride;
  for (size_t offset = 0; dense && offset + sizeof(uint64_t) <= bytes; offset += kStride) {
    uint64_t word = 0;
    std::memcpy(&word, input + offset, sizeof word);
    dense = word != 0;
  }
  return dense;
}

}  // namespace

const std::byte* pack(proto::ChunkHeader& header, const std::byte* input, std::byte* scratch,
                      bool skips_zeros) {
  const proto::Call& call = header.call;
  if (call.wire != call.dtype) {
    reduce::narrow(call.wire, input, scratch, header.bytes / size_of(call.wire));
    input = scratch;
  }
  const bool searches = skips_zeros && !looks_dense(input, header.bytes);
  header.blocks = searches ? proto::nonzero_blocks(input, header.bytes) : proto::all_blocks(header.bytes);
  if (header.blocks == proto::all_blocks(header.bytes)) return input;

  std::byte* end = scratch;
  proto::for_each_run(header.bytes, proto::edges_of(header.blocks),
                      [&](uint32_t block, size_t offset, size_t bytes) {
                        if ((header.blocks & block) == 0) return;
                        std::memmove(end, input + offset, bytes);
                        end += bytes;
                      });
  return scratch;
}

void unpack(const proto::ChunkHeader& header, const std::byte* payload, std::byte* output) {
  const proto::Call& call = header.call;
  const size_t growth = size_of(call.dtype) / size_of(call.wire);
  proto::for_each_run(header.bytes, proto::edges_of(header.blocks),
                      [&](uint32_t block, size_t offset, size_t bytes) {
                        std::byte* target = output + offset * growth;
                        if ((header.blocks & block) == 0) {
                          std::memset(target, 0, bytes * growth);
                          return;
                        }
                        if (call.wire == call.dtype) {
                          std::memcpy(target, payload, bytes);
                        } else {
                          reduce::widen(call.wire, payload, target, bytes / size_of(call.wire));
                        }
                        payload += bytes;
                      });
}

}  // namespace allsum::client
