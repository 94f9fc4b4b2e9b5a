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
  ProgressCounter() = default;
  ProgressCounter(std::byte* word, CUdeviceptr address)
      : word_(reinterpret_cast<uint32_t*>(word)), address_(address) {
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
  uint32_t* word_ = nullptr;
  CUdeviceptr address_ = 0;
};

// Calls and slices are counted over the communicator's life.
struct ProgressCounters {
  ProgressCounter begun;     // by the GPU: calls that their streams have reached
  ProgressCounter agreed;    // by the host: calls that all ranks of the node have made alike
  ProgressCounter staged;    // by the GPU: slices copied to their slots
  ProgressCounter released;  // by the host: slices that all ranks of the node have back
  ProgressCounter finished;  // by the GPU: calls
};

class Staging {
 public:
  Staging(const CudaSettings& settings, const Topology& topology);

  const ProgressCounters& counters() const { return counters_; }
  size_t slots() const { return slots_; }
  size_t slice_bytes() const { return slice_bytes_; }
  size_t pinned_bytes() const { return pinned_bytes_; }
  size_t scratch_bytes() const { return slots_ * slice_bytes_; }

  std::byte* slot(uint64_t slice) const { return pinned_.get() + kCounterBytes + offset(slice); }
  // GPU memory for NCCL's partial results. A rank that is alone on its node has none.
  CUdeviceptr scratch(uint64_t slice) const { return address_of(scratch_.get()) + offset(slice); }

 private:
  size_t offset(uint64_t slice) const { return slice % slots_ * slice_bytes_; }

  size_t slots_;
  size_t slice_bytes_;
  size_t pinned_bytes_;
  PinnedMemory pinned_;
  DeviceMemory scratch_;
  ProgressCounters counters_;
};

}  // namespace allsum::cuda
