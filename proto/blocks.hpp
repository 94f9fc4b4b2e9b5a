// A chunk is cut into at most 32 blocks. Those that are all zero bits stay off the wire, and a mask in the
// header says which are there. -0.0 is not zero bits, so nothing is lost.
#pragma once

#include <algorithm>
#include <bit>
#include <cstddef>
#include <cstdint>
#include <cstring>

#include "proto/wire.hpp"

namespace allsum::proto {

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

// A quick test that samples one word in every 2 KiB, so it finds any run of zeros longer than that. On dense
// data Blocks::nonzero() would cost four times the cache misses, and 2% of the call.
inline bool looks_dense(const std::byte* chunk, size_t chunk_bytes) {
  constexpr size_t kStride = 2048;
  bool dense = chunk_bytes >= 2 * kStride;
  for (size_t offset = 0; dense && offset + sizeof(uint64_t) <= chunk_bytes; offset += kStride)
    dense = word_at(chunk + offset) != 0;
  return dense;
}

// The blocks at which `mask` switches between present and absent.
constexpr uint32_t edges_of(uint32_t mask) { return mask ^ (mask << 1); }

// The blocks of one chunk. Each holds whole groups, and the last may be short.
class Blocks {
 public:
  constexpr Blocks(WireFormat format, size_t chunk_bytes)
      : chunk_bytes_(chunk_bytes),
        // A power of two is a multiple of every other group's size.
        size_(format.wire == Wire::kInt8
                  ? std::max<size_t>(1, std::bit_ceil(chunk_bytes / kInt8GroupBytes) / 32) * kInt8GroupBytes
                  : std::max<size_t>(32, std::bit_ceil(chunk_bytes) / 32)) {}

  constexpr size_t block_bytes() const { return size_; }
  constexpr uint32_t all() const {
    return static_cast<uint32_t>((uint64_t{1} << divide_up(chunk_bytes_, size_)) - 1);
  }

  // The bytes that the blocks in `mask` take when laid end to end.
  constexpr size_t packed_bytes(uint32_t mask) const {
    const size_t end = size_ * static_cast<size_t>(std::bit_width(mask));
    return size_ * static_cast<size_t>(std::popcount(mask)) - (end > chunk_bytes_ ? end - chunk_bytes_ : 0);
  }

  // Calls visit(bit of the run's first block, offset, bytes) for each run of blocks between two edges.
  template <class Visit>
  void for_each_run(uint32_t edges, Visit visit) const {
    for (size_t first = 0; first < 32 && first * size_ < chunk_bytes_;) {
      const uint64_t later_edges = (uint64_t{edges} | uint64_t{1} << 32) >> (first + 1);
      const size_t end = first + 1 + static_cast<size_t>(std::countr_zero(later_edges));
      visit(uint32_t{1} << first, first * size_, std::min(end * size_, chunk_bytes_) - first * size_);
      first = end;
    }
  }

  uint32_t nonzero(const std::byte* chunk) const {
    uint32_t mask = 0;
    for (size_t offset = 0, block = 0; offset < chunk_bytes_; offset += size_, ++block) {
      if (!is_zero(chunk + offset, std::min(size_, chunk_bytes_ - offset))) mask |= uint32_t{1} << block;
    }
    return mask;
  }

 private:
  size_t chunk_bytes_;
  size_t size_;
};

}  // namespace allsum::proto
