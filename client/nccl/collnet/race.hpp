// Whether the reducers beat the ring, from what they and the nodes' links carry now.
#pragma once

#include <allsum/allsum.h>

#include <span>

#include "client/nccl/collnet/member.hpp"

namespace allsum::nccl {

// Every member calls this, with its place among the handles. Throws if a step fails or takes over `limit`.
Objection race_the_ring(allsum_comm* comm, GroupMember& self, std::span<const MemberHandle> members,
                        size_t place, Seconds limit);

}  // namespace allsum::nccl
