// A node's part in a CollNet group, between NCCL's listen and its connect.
#pragma once

#include <optional>
#include <string>

#include "client/nccl/collnet/pool_settings.hpp"
#include "client/nccl/listener.hpp"

namespace allsum::nccl {

// What a member hands out through NCCL. All members see all of them, in one order, so whatever follows from
// them needs no vote.
struct MemberHandle {
  Handle handle;       // for the vote
  Handle link_handle;  // for measuring the link from the member before it
  Secret group;  // random; the first member's names the job. Not a handle's secret: job names are public
  TunerSettings tuning;
  uint32_t loopback_mark;
  float pool_wait_seconds;
  uint8_t mib_in_flight;
  uint8_t cards;
  uint8_t splits_twice;             // see split/notices.hpp
  uint8_t may_have_foreign_chunks;  // see narrowing.hpp
};

struct GroupMember {
  const Device& device;
  MemberHandle handle;
  std::optional<Listener> listener;
  std::optional<Listener> link_listener;
};

// Why the reducers cannot be used; nothing if they can.
using Objection = std::optional<std::string>;

}  // namespace allsum::nccl
