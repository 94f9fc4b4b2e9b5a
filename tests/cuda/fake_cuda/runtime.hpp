// How the fake runtime stands on the fake driver.
#pragma once

#pragma GCC visibility push(default)
#include <cuda_runtime_api.h>
#pragma GCC visibility pop

#include "tests/cuda/fake_cuda/device.hpp"

namespace allsum::fake_cuda {

// The two have the same error codes.
inline cudaError_t as_runtime(CUresult result) { return static_cast<cudaError_t>(result); }
inline CUdeviceptr address(const void* pointer) { return reinterpret_cast<CUdeviceptr>(pointer); }

// Unlike the driver, the runtime gives GPU 0 to a thread that has chosen none.
inline Device& current_device() {
  if (contexts().empty()) contexts() = {&device_at(0)};
  return *contexts().back();
}

cudaError_t with_context(auto driver_function, auto... arguments) {
  current_device();
  return as_runtime(driver_function(arguments...));
}

}  // namespace allsum::fake_cuda
