// The GPU example as it is. Its kernels run on the fake CUDA's streams, one thread of the grid at a time.
#include <cuda_runtime.h>

#include <tuple>

#include "tests/cuda/fake_cuda/fake_cuda.hpp"

namespace {

thread_local uint3 blockIdx, threadIdx;

template <class Argument>
Argument for_kernel(const allsum::fake_cuda::Translate& translate, Argument argument) {
  if constexpr (std::is_pointer_v<Argument>) return static_cast<Argument>(translate(argument));
  return argument;
}

template <class... Parameters, class... Arguments>
cudaError_t launch_on_fake_cuda(const cudaLaunchConfig_t* config, void (*kernel)(Parameters...),
                                Arguments... arguments) {
  allsum::fake_cuda::launch(config->stream,
                            [=, grid = *config](const allsum::fake_cuda::Translate& translate) {
                              const std::tuple translated(for_kernel(translate, arguments)...);
                              for (blockIdx.x = 0; blockIdx.x < grid.gridDim.x; ++blockIdx.x) {
                                for (threadIdx.x = 0; threadIdx.x < grid.blockDim.x; ++threadIdx.x)
                                  std::apply(kernel, translated);
                              }
                            });
  return cudaSuccess;
}

}  // namespace

#define cudaLaunchKernelEx launch_on_fake_cuda
#include "train_cuda.cu"  // NOLINT(bugprone-suspicious-include)
