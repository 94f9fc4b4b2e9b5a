// How a group's members agree on whether to use the reducers. NCCL shares a failed connect only within a
// node, so if some nodes failed and others did not, the job would hang.
#pragma once

#include <optional>
#include <span>
#include <string>

#include "client/nccl/listener.hpp"

namespace allsum::nccl {

// What a member hands out through NCCL. All members see all of them, in one order.
struct MemberHandle {
  Handle handle;
  Secret group;  // the first member's names the job. It is not the secret, since reducers show job names
  TunerSettings tuning;
  uint32_t loopback_mark;
};

struct GroupMember {
  const Device& device;
  MemberHandle handle;
  std::optional<Listener> listener;
};

// Why the reducers cannot be used; nothing if they can.
using Objection = std::optional<std::string>;

// Every member calls it, and all get the same answer: the first objection, a member's silence being one.
// The first handle's owner counts the votes. It waits for `limit`, and the others `grace` longer for its
// verdict.
Objection vote(GroupMember& self, std::span<const MemberHandle> members, const Objection& own, Seconds limit,
               Seconds grace);

}  // namespace allsum::nccl
