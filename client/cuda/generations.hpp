// How a job's GPUs get from one generation to the next. allsum/cuda.h describes these functions.
#pragma once

#include <memory>
#include <span>

#include "client/cuda/communicator.hpp"

namespace allsum::cuda {

using CommPointer = std::unique_ptr<allsum_cuda_comm>;

CommPointer shrink(GpuCommunicator& ended);
// Null if nothing has changed.
CommPointer regroup(GpuCommunicator& comm);
void leave(GpuCommunicator& comm);
CommPointer join(const CudaSettings& given);
void exclude(GpuCommunicator& comm, std::span<const int> ranks);

}  // namespace allsum::cuda
