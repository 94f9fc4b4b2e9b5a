// One CollNet communicator: a member for each node, all-reducing through liballsum.
#pragma once

#include <allsum/allsum.h>

#include <deque>
#include <memory>
#include <mutex>
#include <vector>

#include "client/nccl/collnet/vote.hpp"

namespace allsum::nccl {

class Group {
 public:
  struct Call {
    Group* group;
    allsum_ticket ticket;
    size_t bytes;
  };

  // Blocks while the members join the pool and vote. It throws on all of them or on none.
  Group(Member& self, std::span<const MemberHandle> members, int rank, const PoolSettings& settings);

  // Never null: NCCL would retry without testing the calls that could make room.
  Call* post(const void* in, void* out, size_t count, int dtype, int op);
  // Frees the call once it is done.
  bool test(Call& call);
  // NCCL is about to free the buffer that all calls use. Unfinished ones are aborted.
  void release();
  void close();

 private:
  std::unique_ptr<allsum_comm, void (*)(allsum_comm*)> comm_;

  std::mutex mutex_;
  std::deque<Call> calls_;
  std::vector<Call*> free_calls_;
  allsum_ticket last_ticket_ = 0;
};

bool is_supported(int dtype, int op);

}  // namespace allsum::nccl
