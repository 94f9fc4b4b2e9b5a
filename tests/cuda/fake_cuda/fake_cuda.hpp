// A stand-in for the CUDA driver, the CUDA runtime and NCCL, as one library named libcuda.so.1.
//
// Streams are threads that pause at random. Device pointers fault when host code touches them, and the fake
// CUDA aborts on a pointer out of range or a call that the real libraries' documents forbid. It is only as
// right as our reading of those documents.
//
// torch's CUDA wheel runs on it too, without its kernels: see tests/python/fake_cuda.py.
//
// The variables FAKE_CUDA_GPUS and FAKE_CUDA_COPY_RATE (bytes a second) set its number of GPUs and its speed.
#pragma once

#include <cuda.h>

#include <cstddef>
#include <cstdint>
#include <functional>
#include <string>

#pragma GCC visibility push(default)
namespace allsum::fake_cuda {

inline constexpr int kMostGpus = 16;

struct Behaviour {
  uint64_t seed = 1;
  // All of a GPU's work runs in the order queued, and a full queue blocks the caller, as with
  // CUDA_DEVICE_MAX_CONNECTIONS=1.
  bool one_queue = false;
  // Runs on the calling thread, at the start of each driver function that fail_call() can fail.
  std::function<void(int gpu, const std::string& function)> on_call = {};
};

// Sets the behaviour, and undoes every hold and fault. No stream may exist.
void reset(const Behaviour& next = {});

enum class Work { kToHost, kFromHost, kOnDevice, kCollective, kValueWait, kValueWrite, kOther };

// Work of this kind does not start on the GPU until it is resumed.
void hold(int gpu, Work work);
void resume(int gpu, Work work);

// A kernel is host code, which can reach a device pointer's contents through `translate`.
using Translate = std::function<void*(const void* on_device)>;
void launch(CUstream stream, std::function<void(const Translate& translate)> kernel);

// As after an illegal access: queued work is dropped, and every later call fails.
void fault(int gpu);
// The GPU's `nth` call of a driver function, from now, fails and does nothing.
void fail_call(int gpu, const std::string& function, int nth);
// From now on, ncclCommGetAsyncError reports an error on this GPU.
void break_nccl(int gpu);

struct Activity {
  int queued = 0;       // unfinished work of any kind
  int held = 0;         // streams stopped by hold()
  int frees = 0;        // calls of cuMemFree that wait for the GPU to go idle
  int value_waits = 0;  // streams inside cuStreamWaitValue32's wait
  int collectives = 0;  // NCCL kernels running now, each of which would hold SMs
  int nccl_calls = 0;   // all so far
  int objects = 0;      // allocations, streams, events, communicators and context references alive
  size_t pinned_bytes = 0;
};
Activity activity(int gpu);

}  // namespace allsum::fake_cuda
#pragma GCC visibility pop
