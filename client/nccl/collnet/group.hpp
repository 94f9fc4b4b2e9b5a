// One CollNet communicator: a member for each node, all-reducing through liballsum.
#pragma once

#include <allsum/allsum.h>

#include <list>
#include <memory>
#include <mutex>

#include "client/nccl/collnet/vote.hpp"

namespace allsum::nccl {

// Its text follows "because".
struct Declined : std::runtime_error {
  using std::runtime_error::runtime_error;
};

class Group {
 public:
  struct CollRequest {
    Group* group;
    allsum_ticket ticket;
    size_t bytes;
  };

  // Blocks while the members join the pool, race it against the ring and vote. It throws Declined on all of
  // them or on none.
  Group(GroupMember& self, std::span<const MemberHandle> members, int rank);

  // Never null: NCCL would retry without testing the earlier requests that could make room.
  CollRequest* post(const void* in, void* out, size_t count, int dtype, int op);
  // True once the request is done, which also frees it.
  bool test(CollRequest& pending);
  // NCCL is about to free the buffer that all calls use. Unfinished ones are aborted.
  void release();
  void close();

 private:
  Objection join(const std::string& job, int rank, size_t nodes, Seconds wait);
  void check_pool_is_left();

  std::unique_ptr<allsum_comm, void (*)(allsum_comm*)> comm_;
  proto::Wire wire_ = proto::Wire::kExact;  // of long slices

  std::mutex mutex_;
  std::list<CollRequest> requests_;
  allsum_ticket last_ticket_ = 0;

  // For NCCL's progress thread.
  Clock::time_point last_check_;
  Seconds without_pool_{};
};

bool is_supported(int dtype, int op);

}  // namespace allsum::nccl
