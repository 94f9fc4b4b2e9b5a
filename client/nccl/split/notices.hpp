// What the plugin tells libnccl-split-allsum.so, if that is preloaded. The library does nothing until it has
// heard of a communicator, so it is harmless where the plugin is not in use.
#pragma once

#include <cstddef>

namespace allsum::nccl {

struct SplitNotices {
  // NCCL has made a communicator. `may_gain` says whether the reducers could serve it.
  void (*on_communicator)(size_t ranks, size_t nodes, bool may_gain);
  // NCCL is setting CollNet up for one.
  void (*on_listen)();
};

// For the plugin. Null if the library is not loaded, or ALLSUM_NCCL_SPLIT is off.
const SplitNotices* find_split_notices();

}  // namespace allsum::nccl
