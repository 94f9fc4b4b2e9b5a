#include "client/nccl/split/real_nccl.hpp"

#include <dlfcn.h>
#include <link.h>

#include <atomic>
#include <string>
#include <vector>

namespace allsum::nccl::split {
namespace {

constinit std::atomic<const RealNccl*> found_nccl = nullptr;

template <class Function>
void find(Function*& function, const char* name) {
  function = reinterpret_cast<Function*>(find_later(name));
}

}  // namespace

// RTLD_NEXT would miss a library that Python has loaded, with RTLD_LOCAL.
void* find_later(const char* name) {
  Dl_info own{};
  dladdr(&found_nccl, &own);
  std::vector<std::string> files;
  dl_iterate_phdr(
      [](dl_phdr_info* library, size_t /*size*/, void* list) {
        static_cast<std::vector<std::string>*>(list)->emplace_back(library->dlpi_name);
        return 0;
      },
      &files);
  bool is_later = false;
  for (const std::string& file : files) {
    // The handle stays open, so that the function stays loaded.
    void* library = is_later ? dlopen(file.c_str(), RTLD_LAZY | RTLD_NOLOAD) : nullptr;
    is_later |= file == own.dli_fname;
    if (library == nullptr) continue;
    if (void* function = dlsym(library, name)) return function;
    dlclose(library);
  }
  return nullptr;
}

const RealNccl* real_nccl() {
  if (const RealNccl* known = found_nccl) return known;
  RealNccl nccl{};
  find(nccl.group_start, "ncclGroupStart");
  if (nccl.group_start == nullptr) return nullptr;
  find(nccl.split, "ncclCommSplit");
  find(nccl.group_end, "ncclGroupEnd");
  find(nccl.group_simulate_end, "ncclGroupSimulateEnd");
  find(nccl.get_async_error, "ncclCommGetAsyncError");
  find(nccl.abort, "ncclCommAbort");
  find(nccl.destroy, "ncclCommDestroy");
  find(nccl.count, "ncclCommCount");
  const RealNccl* known = nullptr;
  if (const auto* made = new RealNccl(nccl); !found_nccl.compare_exchange_strong(known, made)) delete made;
  return found_nccl;
}

}  // namespace allsum::nccl::split
