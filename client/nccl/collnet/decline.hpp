// Reasons to stay on the ring that need neither the pool nor a vote, since all members see the same handles.
#pragma once

#include <span>

#include "client/nccl/collnet/member.hpp"

namespace allsum::nccl {

// All of a member's handle but its listeners.
MemberHandle describe_member(const PoolSettings& pool);

// Throws if a handle comes from another version of the plugin.
Objection find_reason_to_decline(std::span<const MemberHandle> members);

// Only one rank of a node takes part in a group. These tell the others how the last of that size went, which
// is only a hint: another job may have left it.
void note_verdict(size_t nodes, bool has_connected);
bool has_this_node_declined(size_t nodes);

// After a failure, this process's later groups wait only briefly for the pool.
void note_whether_pool_answered(bool answered);

}  // namespace allsum::nccl
