// Every CUDA and NCCL function that the library calls, looked up at run time. It uses the driver API, which
// is the same under CUDA 12 and 13, unlike the runtime API. NCCL must be the host process's own copy.
#pragma once

#include <cuda.h>
#include <nccl.h>

#include <string>

// clang-format off
// cuda.h turns some of these names into versioned ones. All of those are in CUDA 12.0.
#define ALLSUM_DRIVER_FUNCTIONS(X) \
  X(cuInit) X(cuGetErrorString) X(cuDeviceGetCount) X(cuDeviceGet) X(cuDeviceGetUuid_v2) \
  X(cuDevicePrimaryCtxRetain) X(cuDevicePrimaryCtxRelease) \
  X(cuCtxGetCurrent) X(cuCtxGetDevice) X(cuCtxPushCurrent) X(cuCtxPopCurrent) \
  X(cuMemAlloc) X(cuMemFree) X(cuMemHostAlloc) X(cuMemFreeHost) X(cuMemHostGetDevicePointer) \
  X(cuPointerGetAttributes) X(cuMemcpyAsync) \
  X(cuStreamCreateWithPriority) X(cuStreamDestroy) X(cuStreamQuery) X(cuStreamSynchronize) \
  X(cuStreamIsCapturing) X(cuThreadExchangeStreamCaptureMode) \
  X(cuStreamWaitEvent) X(cuStreamWaitValue32) X(cuStreamWriteValue32) \
  X(cuEventCreate) X(cuEventDestroy) X(cuEventRecord)

// All of these are in NCCL 2.18.
#define ALLSUM_NCCL_FUNCTIONS(X) \
  X(ncclGetErrorString) X(ncclGetLastError) X(ncclCommGetAsyncError) \
  X(ncclGetUniqueId) X(ncclCommInitRankConfig) X(ncclCommSplit) \
  X(ncclCommCount) X(ncclCommUserRank) X(ncclCommCuDevice) \
  X(ncclCommFinalize) X(ncclCommDestroy) X(ncclCommAbort) X(ncclGroupStart) X(ncclGroupEnd) \
  X(ncclAllReduce) X(ncclReduceScatter) X(ncclAllGather) X(ncclBroadcast) X(ncclReduce)
// clang-format on

namespace allsum::cuda {

#define ALLSUM_POINTER_TO(function) decltype(&::function) function;  // NOLINT(bugprone-macro-parentheses)
struct Driver {
  ALLSUM_DRIVER_FUNCTIONS(ALLSUM_POINTER_TO)
};
struct Nccl {
  ALLSUM_NCCL_FUNCTIONS(ALLSUM_POINTER_TO)
};
#undef ALLSUM_POINTER_TO

// Each loads its library on first use, or throws a GpuFailure that says what is missing.
const Driver& driver();
const Nccl& nccl();
bool process_has_nccl();

std::string describe(CUresult result);

// On an error, these throw "cannot `action`" with the cause.
void check(CUresult result, const char* action);
void check(ncclResult_t result, const char* action);

}  // namespace allsum::cuda
