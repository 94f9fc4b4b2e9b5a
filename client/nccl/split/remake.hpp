// NCCL gives no CollNet to a child that spans the same number of nodes as a parent that has it. That child's
// own child gets one, since its parent has none. So each split is followed by a second, and the program gets
// that grandchild in the child's place.
//
// A rank cannot see what the others found, so all of them make the second split. One that has nothing to gain
// gives no colour, which costs one exchange. The grandchild is kept only if every rank is in it.
#pragma once

#include <atomic>
#include <cstddef>
#include <deque>
#include <mutex>
#include <optional>
#include <vector>

#include "client/nccl/split/notices.hpp"
#include "client/nccl/split/real_nccl.hpp"

namespace allsum::nccl::split {

extern const SplitNotices kNotices;
// Whether the plugin has sent any.
bool has_had_notices();

// The splits that end together: one, or those between ncclGroupStart and ncclGroupEnd.
class Remake {
 public:
  // Starts NCCL's split. `*result` is set by hand_over().
  Status split(Comm parent, int colour, int key, Comm* result, void* config);
  // Whether NCCL has made the children, which for blocking parents it has once its call returns.
  bool has_children();
  // False if NCCL reports an error instead, or the program aborts.
  bool await_children();
  // Makes the grandchildren, and puts each that is whole in its child's place.
  Status split_again();
  void hand_over();

  // From any thread.
  bool is_pending_for(Comm parent);
  // The program aborts that parent. From then on this uses no parent, and writes no result.
  void cancel();

 private:
  struct Split {
    Comm parent;
    size_t parent_nodes;
    Comm* result;
    std::vector<std::byte> config;  // a copy; empty to inherit the parent's
    // NCCL's thread writes these two.
    Comm child = nullptr;
    Comm grandchild = nullptr;
  };

  Status split_children();
  Status await(Comm comm) const;
  void keep_the_better();

  std::deque<Split> splits_;
  std::optional<size_t> listens_before_;
  std::mutex using_parents_;
  std::mutex handing_over_;
  std::atomic<bool> is_cancelled_ = false;
  bool is_pending_ = true;
};

}  // namespace allsum::nccl::split
