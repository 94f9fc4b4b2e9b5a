#include "client/cuda/staging.hpp"

namespace allsum::cuda {

constexpr const char* kPurpose = "slices (ALLSUM_CUDA_MEMORY sets how much)";

// On one node nothing is staged, and scratch memory serves only to warm NCCL up.
Staging::Staging(const CudaSettings& settings, const Topology& topology)
    : slots_(topology.nodes() > 1 ? settings.slots : 1),
      slice_bytes_(settings.slice_bytes),
      pinned_bytes_(kCounterBytes + (topology.nodes() > 1 ? slots_ * slice_bytes_ : 0)),
      pinned_(allocate_pinned(pinned_bytes_, kPurpose)) {
  if (topology.local_size() > 1) scratch_ = allocate_on_device(scratch_bytes(), kPurpose);

  CUdeviceptr mapped = 0;
  check(driver().cuMemHostGetDevicePointer(&mapped, pinned_.get(), 0), "map pinned memory");
  size_t offset = 0;
  for (ProgressCounter* counter :
       {&counters_.begun, &counters_.agreed, &counters_.staged, &counters_.released, &counters_.finished}) {
    *counter = ProgressCounter(pinned_.get() + offset, mapped + offset);
    offset += 128;  // a cache line each
  }
}

}  // namespace allsum::cuda
