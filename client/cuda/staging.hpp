// The memory that slices pass through, and the counters in it by which the GPU and the host report progress.
#pragma once

#include <atomic>
#include <cstdint>

#include "client/cuda/gpu.hpp"
#include "client/cuda/settings.hpp"
#include "client/cuda/topology.hpp"

namespace allsum::cuda {

// A count that one side raises and the other waits for. The shared word holds its low 32 bits, which
// cuStreamWaitValue32 compares with wrap-around.
class ProgressCounter {
 public:
  // Takes the `index`-th cache line of a page, which is given by its addresses on the host and on the GPU.
  ProgressCounter(std::byte* page, CUdeviceptr mapped, size_t index)
      : word_(reinterpret_cast<uint32_t*>(page + 128 * index)), address_(mapped + 128 * index) {
    set(0);
  }

  // The word starts 8 short of wrapping, so that even a short test exercises the wrap-around.
  static uint32_t word_for(uint64_t count) { return static_cast<uint32_t>(count - 8); }
  CUdeviceptr address() const { return address_; }

  void set(uint64_t count) const { std::atomic_ref(*word_).store(word_for(count)); }
  // Widens the word to 64 bits, given an earlier value of the count.
  uint64_t read(uint64_t reached) const {
    return reached + (std::atomic_ref(*word_).load() - word_for(reached));
  }

 private:
  uint32_t* word_;
  CUdeviceptr address_;
};

inline CUdeviceptr device_address_of(std::byte* pinned) {
  CUdeviceptr mapped = 0;
  check(driver().cuMemHostGetDevicePointer(&mapped, pinned, 0), "map pinned memory");
  return mapped;
}

// Calls and slices are counted over the communicator's life.
struct ProgressCounters {
  std::byte* page;
  CUdeviceptr mapped = device_address_of(page);
  ProgressCounter begun{page, mapped, 0};     // by the GPU: calls that their streams have reached
  ProgressCounter agreed{page, mapped, 1};    // by the host: calls that all ranks of the node have made alike
  ProgressCounter staged{page, mapped, 2};    // by the GPU: slices copied to their slots
  ProgressCounter released{page, mapped, 3};  // by the host: slices that all ranks of the node have back
  ProgressCounter finished{page, mapped, 4};  // by the GPU: calls
};

class Staging {
 public:
  // On one node nothing is staged, and scratch memory serves only to warm NCCL up.
  Staging(const CudaSettings& settings, const Topology& topology)
      : slots_(topology.nodes() > 1 ? settings.slots : 1),
        slice_bytes_(settings.slice_bytes),
        pinned_bytes_(kCounterBytes + (topology.nodes() > 1 ? slots_ * slice_bytes_ : 0)),
        scratch_(topology.local_size() > 1 ? allocate_on_device(scratch_bytes(), kPurpose) : nullptr) {}

  const ProgressCounters& counters() const { return counters_; }
  size_t slots() const { return slots_; }
  size_t slice_bytes() const { return slice_bytes_; }
  size_t pinned_bytes() const { return pinned_bytes_; }
  size_t scratch_bytes() const { return slots_ * slice_bytes_; }

  std::byte* slot(uint64_t slice) const { return pinned_.get() + kCounterBytes + offset(slice); }
  // GPU memory for NCCL's partial results. A rank that is alone on its node has none.
  CUdeviceptr scratch(uint64_t slice) const { return address_of(scratch_.get()) + offset(slice); }

 private:
  static constexpr const char* kPurpose = "slices (ALLSUM_CUDA_MEMORY sets how much)";

  size_t offset(uint64_t slice) const { return slice % slots_ * slice_bytes_; }

  size_t slots_;
  size_t slice_bytes_;
  size_t pinned_bytes_;
  PinnedMemory pinned_ = allocate_pinned(pinned_bytes_, kPurpose);
  DeviceMemory scratch_;
  ProgressCounters counters_{pinned_.get()};
};

}  // namespace allsum::cuda
