// The runtime's functions that the tests and the example call.
#include "tests/cuda/fake_cuda/runtime.hpp"

using namespace allsum::fake_cuda;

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
  return with_context(cuMemAlloc, reinterpret_cast<CUdeviceptr*>(memory), bytes);
}

cudaError_t cudaMallocHost(void** memory, size_t bytes) {
  return with_context(cuMemHostAlloc, memory, bytes, 0);
}
cudaError_t cudaFree(void* memory) { return with_context(cuMemFree, address(memory)); }
cudaError_t cudaFreeHost(void* memory) { return with_context(cuMemFreeHost, memory); }

// With pageable memory, the real one is done with the host buffer when it returns, so this one synchronizes.
cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t bytes, cudaMemcpyKind, cudaStream_t stream) {
  if (bytes == 0) return cudaSuccess;
  current_device();
  const CUresult result = enter("cudaMemcpyAsync", [&](Device& device) {
    queue_copy(device.resolve(stream), address(to), address(from), bytes);
    return CUDA_SUCCESS;
  });
  const bool pageable =
      kind_of(address(to)) == Memory::kUnknown || kind_of(address(from)) == Memory::kUnknown;
  return as_runtime(result == CUDA_SUCCESS && pageable ? cuStreamSynchronize(stream) : result);
}

cudaError_t cudaStreamCreateWithFlags(cudaStream_t* stream, unsigned flags) {
  return with_context(cuStreamCreateWithPriority, stream, flags, 0);
}

cudaError_t cudaStreamDestroy(cudaStream_t stream) { return as_runtime(cuStreamDestroy(stream)); }
cudaError_t cudaStreamQuery(cudaStream_t stream) { return with_context(cuStreamQuery, stream); }
cudaError_t cudaStreamSynchronize(cudaStream_t stream) { return with_context(cuStreamSynchronize, stream); }

cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned flags) {
  return with_context(cuEventCreate, event, flags);
}
cudaError_t cudaEventDestroy(cudaEvent_t event) { return as_runtime(cuEventDestroy(event)); }
cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
  return with_context(cuEventRecord, event, stream);
}

cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned flags) {
  return with_context(cuStreamWaitEvent, stream, event, flags);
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
