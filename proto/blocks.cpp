#include "proto/blocks.hpp"

#include <cstring>

namespace allsum::proto {
namespace {

uint64_t word_at(const std::byte* data) {
  uint64_t word = 0;
  std::memcpy(&word, data, sizeof word);
  return word;
}

bool is_zero(const std::byte* data, size_t size) {
  // Dense data shows in the first word.
  if (size >= sizeof(uint64_t) && word_at(data) != 0) return false;
  return data[0] == std::byte{0} && std::memcmp(data, data + 1, size - 1) == 0;
}

}  // namespace

bool looks_dense(const std::byte* chunk, size_t chunk_bytes) {
  constexpr size_t kStride = 2048;
  bool dense = chunk_bytes >= 2 * kStride;
  for (size_t offset = 0; dense && offset + sizeof(uint64_t) <= chunk_bytes; offset += kStride)
    dense = word_at(chunk + offset) != 0;
  return dense;
}

uint32_t nonzero_blocks(const std::byte* chunk, size_t chunk_bytes) {
  const size_t size = block_bytes(chunk_bytes);
  uint32_t mask = 0;
  for (size_t offset = 0, block = 0; offset < chunk_bytes; offset += size, ++block) {
    if (!is_zero(chunk + offset, std::min(size, chunk_bytes - offset))) mask |= uint32_t{1} << block;
  }
  return mask;
}

}  // namespace allsum::proto
