// One GPU's context, and RAII handles for the streams, events and memory in it.
#pragma once

#include <memory>

#include "client/cuda/libraries.hpp"

namespace allsum::cuda {

// Throws if there is no GPU.
int count_gpus();

// Holds a GPU's primary context, which is the one that the CUDA runtime and NCCL use.
class Gpu {
 public:
  // A negative ordinal means the calling thread's current GPU.
  explicit Gpu(int ordinal);
  Gpu(const Gpu&) = delete;
  Gpu& operator=(const Gpu&) = delete;
  ~Gpu();

  int ordinal() const { return ordinal_; }
  CUuuid uuid() const;

  // Makes the context current, and relaxes the capture mode so that our calls do not invalidate a CUDA graph
  // that another stream is capturing. The destructor restores both.
  class Scope {
   public:
    explicit Scope(const Gpu& gpu) noexcept;
    Scope(const Scope&) = delete;
    Scope& operator=(const Scope&) = delete;
    ~Scope();

   private:
    bool pushed_;  // false if the push failed, which the next CUDA call reports
    CUstreamCaptureMode mode_ = CU_STREAM_CAPTURE_MODE_RELAXED;
  };

 private:
  int ordinal_ = 0;
  CUdevice device_ = 0;
  CUcontext context_ = nullptr;
};

// These handles must be created and destroyed within a Gpu::Scope.
struct Release {
  void operator()(CUstream stream) const { driver().cuStreamDestroy(stream); }
  void operator()(CUevent event) const { driver().cuEventDestroy(event); }
  void operator()(std::byte* pinned) const { driver().cuMemFreeHost(pinned); }
  void operator()(void* on_device) const { driver().cuMemFree(reinterpret_cast<CUdeviceptr>(on_device)); }
};
using GpuStream = std::unique_ptr<CUstream_st, Release>;
using GpuEvent = std::unique_ptr<CUevent_st, Release>;
using PinnedMemory = std::unique_ptr<std::byte, Release>;
using DeviceMemory = std::unique_ptr<void, Release>;

GpuStream make_stream();
GpuEvent make_event();
// `purpose` goes into the message of a failure.
PinnedMemory allocate_pinned(size_t bytes, const char* purpose);
DeviceMemory allocate_on_device(size_t bytes, const char* purpose);

inline CUdeviceptr address_of(const void* pointer) { return reinterpret_cast<CUdeviceptr>(pointer); }
inline void* pointer_to(CUdeviceptr address) {
  return reinterpret_cast<void*>(address);  // NOLINT(performance-no-int-to-ptr)
}

bool is_device_memory(CUdeviceptr address);

}  // namespace allsum::cuda
