// A chunk is cut into at most 32 blocks. Those that are all zero bits stay off the wire, and a mask in the
// header says which are there. -0.0 is not zero bits, so nothing is lost.
#pragma once

#include <algorithm>
#include <bit>
#include <cstddef>
#include <cstdint>
#include <cstring>

namespace allsum::proto {

constexpr size_t block_bytes(size_t chunk_bytes) {
  return std::max<size_t>(32, std::bit_ceil(chunk_bytes) / 32);
}

constexpr uint32_t all_blocks(size_t chunk_bytes) {
  const size_t size = block_bytes(chunk_bytes);
  return static_cast<uint32_t>((uint64_t{1} << ((chunk_bytes + size - 1) / size)) - 1);
}

// The bytes that the blocks in `mask` take when laid end to end. The last block may be short.
constexpr size_t packed_bytes(size_t chunk_bytes, uint32_t mask) {
  const size_t size = block_bytes(chunk_bytes);
  const size_t end = size * static_cast<size_t>(std::bit_width(mask));
  return size * static_cast<size_t>(std::popcount(mask)) - (end > chunk_bytes ? end - chunk_bytes : 0);
}

// The blocks at which `mask` switches between present and absent.
constexpr uint32_t edges_of(uint32_t mask) { return mask ^ (mask << 1); }

// Calls visit(bit of the run's first block, offset, bytes) for each run of blocks between two edges.
template <class Visit>
void for_each_run(size_t chunk_bytes, uint32_t edges, Visit visit) {
  const size_t size = block_bytes(chunk_bytes);
  for (size_t first = 0; first < 32 && first * size < chunk_bytes;) {
    const uint64_t later_edges = (uint64_t{edges} | uint64_t{1} << 32) >> (first + 1);
    const size_t end = first + 1 + static_cast<size_t>(std::countr_zero(later_edges));
    visit(uint32_t{1} << first, first * size, std::min(end * size, chunk_bytes) - first * size);
    first = end;
  }
}

inline uint64_t word_at(const std::byte* data) {
  uint64_t word = 0;
  std::memcpy(&word, data, sizeof word);
  return word;
}

inline bool is_zero(const std::byte* data, size_t size) {
  // Dense data shows in the first word.
  if (size >= sizeof(uint64_t) && word_at(data) != 0) return false;
  return data[0] == std::byte{0} && std::memcmp(data, data + 1, size - 1) == 0;
}

inline uint32_t nonzero_blocks(const std::byte* chunk, size_t chunk_bytes) {
  const size_t size = block_bytes(chunk_bytes);
  uint32_t mask = 0;
  for (size_t offset = 0, block = 0; offset < chunk_bytes; offset += size, ++block) {
    if (!is_zero(chunk + offset, std::min(size, chunk_bytes - offset))) mask |= uint32_t{1} << block;
  }
  return mask;
}

// A quick test that samples one word in every 2 KiB, so it finds any run of zeros longer than that. On dense
// data nonzero_blocks() would cost four times the cache misses, and 2% of the call.
inline bool looks_dense(const std::byte* chunk, size_t chunk_bytes) {
  constexpr size_t kStride = 2048;
  bool dense = chunk_bytes >= 2 * kStride;
  for (size_t offset = 0; dense && offset + sizeof(uint64_t) <= chunk_bytes; offset += kStride)
    dense = word_at(chunk + offset) != 0;
  return dense;
}

}  // namespace allsum::proto
