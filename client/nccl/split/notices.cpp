#include "client/nccl/split/notices.hpp"

#include <dlfcn.h>

#include "client/nccl/plugin.hpp"

namespace allsum::nccl {

const SplitNotices* find_split_notices() {
  const auto get =
      reinterpret_cast<const SplitNotices* (*)()>(dlsym(RTLD_DEFAULT, "allsum_nccl_split_notices"));
  return get != nullptr && Plugin::get().remakes_splits ? get() : nullptr;
}

}  // namespace allsum::nccl
