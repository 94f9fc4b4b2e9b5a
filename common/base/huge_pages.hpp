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

// Uninitialised memory for a large ring, where every small page would cost a miss in the TLB.
inline HugePages allocate_huge_pages(size_t bytes) {
  constexpr size_t kHugePage = 2 << 20;
  void* memory = nullptr;
  if (posix_memalign(&memory, bytes < kHugePage ? alignof(std::max_align_t) : kHugePage, bytes) != 0)
    throw std::bad_alloc();
  if (bytes >= kHugePage) madvise(memory, bytes, MADV_HUGEPAGE);
  return HugePages(static_cast<std::byte*>(memory));
}

}  // namespace allsum
