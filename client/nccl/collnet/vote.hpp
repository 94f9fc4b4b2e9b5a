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
  Secret group;  // random; the first member's names the job. Not the handle's secret: job names are public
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

// Every member calls this, and all get the same answer: the first objection. A member that does not vote
// counts as objecting. The first member counts the votes and waits for them up to `limit`; the others wait
// `grace` longer for its verdict.
Objection vote(GroupMember& self, std::span<const MemberHandle> members, const Objection& own, Seconds limit,
               Seconds grace);

}  // namespace allsum::nccl
