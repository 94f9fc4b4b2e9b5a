#pragma once

#include <sys/mman.h>
#include <unistd.h>

#include <cstddef>
#include <cstdlib>
#include <memory>
#include <new>

namespace allsum {

struct FreeMemory {
  void operator()(std::byte* memory) const { std::free(memory); }
};
using SmallPages = std::unique_ptr<std::byte[], FreeMemory>;

// Uninitialised memory that takes room only where it is written. The first write to a huge page would also
// stall for milliseconds.
inline SmallPages allocate_small_pages(size_t bytes) {
  void* memory = nullptr;
  if (posix_memalign(&memory, static_cast<size_t>(getpagesize()), bytes) != 0) throw std::bad_alloc();
  madvise(memory, bytes, MADV_NOHUGEPAGE);
  return SmallPages(static_cast<std::byte*>(memory));
}

}  // namespace allsum
