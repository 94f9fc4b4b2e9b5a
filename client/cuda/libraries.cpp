#include "client/cuda/libraries.hpp"

#include <dlfcn.h>

#include "client/cuda/failure.hpp"

namespace allsum::cuda {
namespace {

constexpr const char* kNcclFile = "libnccl.so.2";

template <class Function>
void find(void* library, const char* name, const char* requirement, Function& function) {
  function = reinterpret_cast<Function>(dlsym(library, name));
  if (!function) throw GpuFailure(ALLSUM_SYSTEM_ERROR, name, " is missing: GPU buffers need ", requirement);
}

// The second macro lets cuda.h's own macros expand first, so that dlsym gets the versioned name.
#define ALLSUM_TEXT(name) #name
#define ALLSUM_FIND(function) find(library, ALLSUM_TEXT(function), requirement, table.function);

}  // namespace

const Driver& driver() {
  static const Driver loaded = [] {
    void* library = dlopen("libcuda.so.1", RTLD_NOW);
    if (!library) throw GpuFailure(ALLSUM_SYSTEM_ERROR, "GPU buffers need the NVIDIA driver: ", dlerror());
    const char* requirement = "a driver for CUDA 12 or later";
    Driver table{};
    ALLSUM_DRIVER_FUNCTIONS(ALLSUM_FIND)
    return table;
  }();
  return loaded;
}

const Nccl& nccl() {
  static const Nccl loaded = [] {
    // The global lookup finds an NCCL that has another file name or is linked into the program. Failing that,
    // dlopen prefers a copy that is already loaded, even with RTLD_LOCAL as in Python, to one on disk.
    void* library = RTLD_DEFAULT;
    if (!dlsym(RTLD_DEFAULT, "ncclAllReduce")) {
      library = dlopen(kNcclFile, RTLD_NOW);
      if (!library) throw GpuFailure(ALLSUM_SYSTEM_ERROR, "several GPUs in a node need NCCL: ", dlerror());
    }
    const char* requirement = "NCCL 2.18 or later";
    Nccl table{};
    ALLSUM_NCCL_FUNCTIONS(ALLSUM_FIND)
    return table;
  }();
  return loaded;
}

bool process_has_nccl() {
  return dlsym(RTLD_DEFAULT, "ncclAllReduce") || dlopen(kNcclFile, RTLD_NOW | RTLD_NOLOAD);
}

std::string describe(CUresult result) {
  const char* text = nullptr;
  const bool known = driver().cuGetErrorString(result, &text) == CUDA_SUCCESS && text;
  return cat(known ? text : "unknown error", " (CUDA error ", static_cast<int>(result), ")");
}

void check(CUresult result, const char* action) {
  if (result != CUDA_SUCCESS)
    throw GpuFailure(ALLSUM_SYSTEM_ERROR, "cannot ", action, ": ", describe(result));
}

void check(ncclResult_t result, const char* action) {
  if (result == ncclSuccess) return;
  const char* detail = nccl().ncclGetLastError(nullptr);
  throw GpuFailure(ALLSUM_SYSTEM_ERROR, "NCCL cannot ", action, ": ", nccl().ncclGetErrorString(result),
                   detail && *detail ? ": " + printable(detail) : "");
}

}  // namespace allsum::cuda
