#pragma once

#include <sys/mman.h>

#include <cstddef>
#include <cstdlib>
#include <memory>
#include <new>

namespace allsum {

struct FreeMemory {
  void operator()(std::byte* memory) const { std::free(memory); }
};
using HugePages = std::unique_ptr<std::byte[], FreeMemory>;

inline constexpr size_t kHugePageBytes = 2 << 20;

// Uninitialised memory for a large ring, aligned so that it can be given huge pages.
inline HugePages allocate_for_huge_pages(size_t bytes) {
  void* memory = nullptr;
  if (posix_memalign(&memory, bytes < kHugePageBytes ? alignof(std::max_align_t) : kHugePageBytes, bytes) !=
      0)
    throw std::bad_alloc();
  return HugePages(static_cast<std::byte*>(memory));
}

// Huge pages spare a miss in the TLB for every small one. Small pages take room only where they are written.
inline void use_huge_pages(const HugePages& memory, size_t bytes, bool are_wanted) {
  if (bytes >= kHugePageBytes) madvise(memory.get(), bytes, are_wanted ? MADV_HUGEPAGE : MADV_NOHUGEPAGE);
}

}  // namespace allsum
