#include "client/cuda/gpu.hpp"

#include "client/cuda/failure.hpp"

namespace allsum::cuda {

int count_gpus() {
  int count = 0;
  check(driver().cuInit(0), "start CUDA");
  check(driver().cuDeviceGetCount(&count), "count the GPUs");
  return count;
}

Gpu::Gpu(int ordinal) {
  check(driver().cuInit(0), "start CUDA");
  if (ordinal < 0) {
    CUcontext current = nullptr;
    check(driver().cuCtxGetCurrent(&current), "find the current GPU");
    ordinal = 0;  // the CUDA runtime's default for a thread with no context
    if (current) check(driver().cuCtxGetDevice(&ordinal), "find the current GPU");
  }
  ordinal_ = ordinal;
  const CUresult found = driver().cuDeviceGet(&device_, ordinal);
  require(found == CUDA_SUCCESS, "there is no GPU ", ordinal, ": ", describe(found));
  check(driver().cuDevicePrimaryCtxRetain(&context_, device_), "open the GPU");
}

Gpu::~Gpu() { driver().cuDevicePrimaryCtxRelease(device_); }

CUuuid Gpu::uuid() const {
  CUuuid uuid{};
  check(driver().cuDeviceGetUuid_v2(&uuid, device_), "identify the GPU");
  return uuid;
}

Gpu::Scope::Scope(const Gpu& gpu) noexcept
    : pushed_(driver().cuCtxPushCurrent(gpu.context_) == CUDA_SUCCESS) {
  driver().cuThreadExchangeStreamCaptureMode(&mode_);
}

Gpu::Scope::~Scope() {
  driver().cuThreadExchangeStreamCaptureMode(&mode_);
  CUcontext popped = nullptr;
  if (pushed_) driver().cuCtxPopCurrent(&popped);
}

GpuStream make_stream() {
  // CUDA clamps this to its highest priority, so that a slice's short kernels do not queue behind the
  // program's. The stream is non-blocking, or the default stream would wait for the network with it.
  constexpr int kPriority = -100;
  CUstream stream = nullptr;
  check(driver().cuStreamCreateWithPriority(&stream, CU_STREAM_NON_BLOCKING, kPriority), "create a stream");
  return GpuStream(stream);
}

GpuEvent make_event() {
  CUevent event = nullptr;
  check(driver().cuEventCreate(&event, CU_EVENT_DISABLE_TIMING), "create an event");
  return GpuEvent(event);
}

PinnedMemory allocate_pinned(size_t bytes, const char* purpose) {
  void* memory = nullptr;
  check(driver().cuMemHostAlloc(&memory, bytes, CU_MEMHOSTALLOC_DEVICEMAP),
        cat("get ", format_bytes(bytes), " of pinned memory for ", purpose).c_str());
  return PinnedMemory(static_cast<std::byte*>(memory));
}

DeviceMemory allocate_on_device(size_t bytes, const char* purpose) {
  CUdeviceptr memory = 0;
  check(driver().cuMemAlloc(&memory, bytes),
        cat("get ", format_bytes(bytes), " of GPU memory for ", purpose).c_str());
  return DeviceMemory(pointer_to(memory));
}

bool is_device_memory(CUdeviceptr address) {
  CUpointer_attribute attribute = CU_POINTER_ATTRIBUTE_MEMORY_TYPE;
  unsigned type = 0;
  void* answer = &type;
  check(driver().cuPointerGetAttributes(1, &attribute, &answer, address), "look up a buffer");
  return type == CU_MEMORYTYPE_DEVICE || type == CU_MEMORYTYPE_UNIFIED;
}

}  // namespace allsum::cuda
