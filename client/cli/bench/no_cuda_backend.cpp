// Replaces cuda_backend.cpp in a build without liballsum-cuda.
#include <stdexcept>

#include "client/cli/bench/backend.hpp"

namespace allsum::cli {

std::unique_ptr<BenchBackend> make_cuda_backend(const Options&, bool, size_t) {
  throw std::invalid_argument(
      "--cuda cannot be used: this allsum was built without the CUDA Toolkit and NCCL");
}

}  // namespace allsum::cli
