// The runtime's functions that the tests and the example call. Its error codes are the driver's.
#pragma GCC visibility push(default)
#include <cuda_runtime_api.h>
#pragma GCC visibility pop

#include "tests/cuda/fake_cuda/device.hpp"

using namespace allsum::fake_cuda;

namespace {

cudaError_t as_runtime(CUresult result) { return static_cast<cudaError_t>(result); }
CUdeviceptr address(const void* pointer) { return reinterpret_cast<CUdeviceptr>(pointer); }

}  // namespace

// NOLINTBEGIN(readability-inconsistent-declaration-parameter-name)
const char* cudaGetErrorString(cudaError_t error) {
  const char* text = nullptr;
  cuGetErrorString(static_cast<CUresult>(error), &text);
  return text;
}

cudaError_t cudaGetDeviceCount(int* count) {
  cuDeviceGetCount(count);
  return as_runtime(cuInit(0));
}

cudaError_t cudaSetDevice(int ordinal) {
  if (ordinal < 0 || ordinal >= gpu_count()) return cudaErrorInvalidDevice;
  contexts() = {&device_at(ordinal)};
  return cudaSuccess;
}

cudaError_t cudaMalloc(void** memory, size_t bytes) {
  return as_runtime(cuMemAlloc(reinterpret_cast<CUdeviceptr*>(memory), bytes));
}

cudaError_t cudaMallocHost(void** memory, size_t bytes) {
  return as_runtime(cuMemHostAlloc(memory, bytes, 0));
}
cudaError_t cudaFree(void* memory) { return as_runtime(cuMemFree(address(memory))); }
cudaError_t cudaFreeHost(void* memory) { return as_runtime(cuMemFreeHost(memory)); }

// With pageable memory, the real one is done with the host buffer when it returns, so this one synchronizes.
cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t bytes, cudaMemcpyKind, cudaStream_t stream) {
  if (bytes == 0) return cudaSuccess;
  const CUresult result = enter("cudaMemcpyAsync", [&](Device& device) {
    queue_copy(device.resolve(stream), address(to), address(from), bytes);
    return CUDA_SUCCESS;
  });
  const bool pageable =
      kind_of(address(to)) == Memory::kUnknown || kind_of(address(from)) == Memory::kUnknown;
  return as_runtime(result == CUDA_SUCCESS && pageable ? cuStreamSynchronize(stream) : result);
}

cudaError_t cudaStreamCreateWithFlags(cudaStream_t* stream, unsigned flags) {
  return as_runtime(cuStreamCreateWithPriority(stream, flags, 0));
}

cudaError_t cudaStreamDestroy(cudaStream_t stream) { return as_runtime(cuStreamDestroy(stream)); }
cudaError_t cudaStreamQuery(cudaStream_t stream) { return as_runtime(cuStreamQuery(stream)); }
cudaError_t cudaStreamSynchronize(cudaStream_t stream) { return as_runtime(cuStreamSynchronize(stream)); }

cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned flags) {
  return as_runtime(cuEventCreate(event, flags));
}
cudaError_t cudaEventDestroy(cudaEvent_t event) { return as_runtime(cuEventDestroy(event)); }
cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
  return as_runtime(cuEventRecord(event, stream));
}

cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned flags) {
  return as_runtime(cuStreamWaitEvent(stream, event, flags));
}

cudaError_t cudaStreamBeginCapture(cudaStream_t stream, cudaStreamCaptureMode) {
  stream->capturing = true;
  return cudaSuccess;
}

cudaError_t cudaStreamEndCapture(cudaStream_t stream, cudaGraph_t* graph) {
  stream->capturing = false;
  *graph = nullptr;
  return cudaSuccess;
}
// NOLINTEND(readability-inconsistent-declaration-parameter-name)
