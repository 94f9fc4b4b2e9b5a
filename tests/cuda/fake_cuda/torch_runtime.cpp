// The runtime's functions that only torch calls. tests/python/fake_cuda.py loads them ahead of the wheel's
// own runtime, which keeps all the others and fails each for want of a driver.
#include <cstdio>
#include <cstring>

#include "tests/cuda/fake_cuda/runtime.hpp"

using namespace allsum::fake_cuda;

namespace {

constexpr size_t kGpuBytes = size_t{16} << 30;

thread_local cudaError_t launch_error = cudaSuccess;

// It prints too, since a launch with <<<>>> returns nothing and its caller may not ask.
cudaError_t refuse_kernel() {
  std::fputs("fake CUDA: a compiled kernel was launched, and did not run\n", stderr);
  return launch_error = cudaErrorNoKernelImageForDevice;
}

}  // namespace

#pragma GCC visibility push(default)
// What nvcc makes of <<<>>>. The launch is left out unless this gives 0.
// NOLINTNEXTLINE(bugprone-reserved-identifier,readability-identifier-naming)
extern "C" unsigned __cudaPushCallConfiguration(dim3, dim3, size_t, cudaStream_t) { return refuse_kernel(); }

// For tests in Python.
extern "C" int fake_cuda_nccl_calls(int gpu) { return activity(gpu).nccl_calls; }
#pragma GCC visibility pop

// NOLINTBEGIN(readability-inconsistent-declaration-parameter-name)
cudaError_t cudaLaunchKernel(const void*, dim3, dim3, void**, size_t, cudaStream_t) {
  return refuse_kernel();
}
cudaError_t cudaLaunchKernelExC(const cudaLaunchConfig_t*, const void*, void**) { return refuse_kernel(); }
cudaError_t cudaPeekAtLastError() { return launch_error; }
cudaError_t cudaGetLastError() { return std::exchange(launch_error, cudaSuccess); }

cudaError_t cudaDriverGetVersion(int* version) {
  *version = CUDA_VERSION;
  return cudaSuccess;
}

cudaError_t cudaGetDevice(int* ordinal) {
  *ordinal = contexts().empty() ? 0 : contexts().back()->ordinal();
  return cudaSuccess;
}

cudaError_t cudaGetDeviceProperties(cudaDeviceProp* properties, int ordinal) {
  *properties = {.name = "fake GPU"};
  properties->totalGlobalMem = kGpuBytes;
  properties->major = 9;
  // Torch divides by these before it launches a kernel.
  properties->warpSize = 32;
  properties->multiProcessorCount = 1;
  properties->maxThreadsPerBlock = properties->maxThreadsPerMultiProcessor = 1024;
  return as_runtime(cuDeviceGetUuid(&properties->uuid, ordinal));
}

cudaError_t cudaDeviceSynchronize() {
  current_device().synchronize();
  return current_device().faulted ? cudaErrorIllegalAddress : cudaSuccess;
}

cudaError_t cudaMemGetInfo(size_t* unused, size_t* total) {
  *unused = *total = kGpuBytes;
  return cudaSuccess;
}

cudaError_t cudaHostAlloc(void** memory, size_t bytes, unsigned) { return cudaMallocHost(memory, bytes); }

cudaError_t cudaPointerGetAttributes(cudaPointerAttributes* attributes, const void* pointer) {
  const Memory kind = kind_of(address(pointer));
  *attributes = {.type = kind == Memory::kDevice   ? cudaMemoryTypeDevice
                         : kind == Memory::kPinned ? cudaMemoryTypeHost
                                                   : cudaMemoryTypeUnregistered};
  return cudaSuccess;
}

cudaError_t cudaMemsetAsync(void* memory, int value, size_t bytes, cudaStream_t stream) {
  if (bytes == 0) return cudaSuccess;
  return with_context(enter, "cudaMemsetAsync", [=](Device& device) {
    device.resolve(stream)->queue(Work::kOnDevice, [=, &device] {
      std::memset(contents(device, Memory::kDevice, address(memory), bytes), value, bytes);
    });
    return CUDA_SUCCESS;
  });
}

cudaError_t cudaDeviceGetStreamPriorityRange(int* least, int* greatest) {
  *least = 0;
  *greatest = -1;
  return cudaSuccess;
}

cudaError_t cudaStreamCreateWithPriority(cudaStream_t* stream, unsigned flags, int) {
  return cudaStreamCreateWithFlags(stream, flags);
}

cudaError_t cudaStreamIsCapturing(cudaStream_t stream, cudaStreamCaptureStatus* status) {
  *status = stream && stream->capturing ? cudaStreamCaptureStatusActive : cudaStreamCaptureStatusNone;
  return cudaSuccess;
}

#if CUDART_VERSION >= 13000
cudaError_t cudaStreamGetCaptureInfo(cudaStream_t stream, cudaStreamCaptureStatus* status,
                                     unsigned long long*, cudaGraph_t*, const cudaGraphNode_t**,
                                     const cudaGraphEdgeData**, size_t*) {
  return cudaStreamIsCapturing(stream, status);
}
#endif

cudaError_t cudaThreadExchangeStreamCaptureMode(cudaStreamCaptureMode* mode) {
  auto drivers = static_cast<CUstreamCaptureMode>(*mode);
  const CUresult result = cuThreadExchangeStreamCaptureMode(&drivers);
  *mode = static_cast<cudaStreamCaptureMode>(drivers);
  return as_runtime(result);
}

cudaError_t cudaEventRecordWithFlags(cudaEvent_t event, cudaStream_t stream, unsigned) {
  return cudaEventRecord(event, stream);
}

cudaError_t cudaEventQuery(cudaEvent_t event) { return as_runtime(cuEventQuery(event)); }
cudaError_t cudaEventSynchronize(cudaEvent_t event) { return as_runtime(cuEventSynchronize(event)); }
// NOLINTEND(readability-inconsistent-declaration-parameter-name)
