// How a group's members agree on whether to use the reducers. NCCL shares a failed connect only within a
// node, so if some nodes failed and others did not, the job would hang.
#pragma once

#include <span>

#include "client/nccl/collnet/member.hpp"

namespace allsum::nccl {

// NCCL's rank numbers the nodes, but the handles are in the order of their GPUs' ranks.
size_t place_among(std::span<const MemberHandle> members, const GroupMember& self);

// Every member calls this, and all get the same answer: the first objection. A member that does not vote
// counts as objecting. The first member counts the votes and waits for them up to `limit`; the others wait
// `grace` longer for its verdict.
Objection vote(GroupMember& self, std::span<const MemberHandle> members, const Objection& own, Seconds limit,
               Seconds grace);

}  // namespace allsum::nccl
