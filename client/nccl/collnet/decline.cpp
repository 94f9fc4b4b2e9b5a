#include "client/nccl/collnet/decline.hpp"

#include <algorithm>
#include <atomic>
#include <map>

#include "client/nccl/collnet/causes.hpp"
#include "client/nccl/collnet/channels.hpp"
#include "client/nccl/collnet/narrowing.hpp"
#include "client/nccl/plugin.hpp"
#include "client/nccl/split/notices.hpp"
#include "common/base/random.hpp"
#include "common/base/text.hpp"
#include "common/config/per_process.hpp"
#include "common/host/abstract_socket.hpp"

namespace allsum::nccl {
namespace {

// Enough to join a pool that is up.
constexpr Seconds kBriefWait(3);

constinit std::atomic<bool> pool_was_silent = false;

// Sockets whose names tell the node's other ranks, by the number of nodes.
constinit config::PerProcess<std::map<size_t, net::Fd>> declined_groups;

std::string name_of_declined(size_t nodes) {
  return cat("allsum-nccl-declined-", nodes, "-",
             std::hash<std::string>()(kSettings.servers.text().value_or("")));
}

// A card with under half the speed of the fastest adds too little to a ring to matter.
uint8_t count_cards(const std::vector<Device>& devices) {
  const int fastest = std::ranges::max(devices, {}, &Device::speed).speed;
  return static_cast<uint8_t>(
      std::ranges::count_if(devices, [&](const Device& d) { return d.speed >= fastest / 2; }));
}

}  // namespace

MemberHandle describe_member(const PoolSettings& pool) {
  // NCCL connects CollNet even for a communicator with too many GPUs to use it, and does not say how many.
  const bool is_doubtful = pool_was_silent || config::ranks_on_this_host() > kMostGpusOnNode;
  return {.group = random_value<Secret>(),
          .tuning = pool.tuning,
          .loopback_mark = pool.loopback_mark,
          .pool_wait_seconds =
              static_cast<float>((is_doubtful ? std::min(pool.wait, kBriefWait) : pool.wait).count()),
          .mib_in_flight = static_cast<uint8_t>(bytes_in_flight() >> 20),
          .cards = count_cards(Plugin::get().devices),
          .splits_twice = find_split_notices() != nullptr,
          .may_have_foreign_chunks = may_have_foreign_chunks()};
}

Objection find_reason_to_decline(std::span<const MemberHandle> members) {
  for (const MemberHandle& member : members) Handle::read(&member.handle);
  const MemberHandle& first = members.front();
  for (const MemberHandle& member : members) {
    if (member.handle.family == 0) return "a node could not listen for the vote";
    if (member.splits_twice != first.splits_twice) {
      log_warning_once(
          "only some nodes have libnccl-split-allsum.so, so ncclCommSplit would hang; start all under "
          "`allsum run`, with the same ALLSUM_NCCL_SPLIT");
    }
    if (first.loopback_mark != 0 && member.loopback_mark != 0 && member.loopback_mark != first.loopback_mark)
      return "each node has a pool of its own; name a shared one in ALLSUM_SERVERS";
    if (member.tuning.wire != first.tuning.wire) return "nodes differ in ALLSUM_WIRE";
    if (member.tuning != first.tuning)
      return "nodes differ in ALLSUM_NCCL_MIN_BYTES, NCCL_MIN_NCHANNELS or NCCL_ALGO";
  }
  if (first.tuning.algo == AlgoChoice::kForces) return {};
  if (first.tuning.algo == AlgoChoice::kExcludes) return kAlgoExcludes;
  if (members.size() < kLeastNodes) return kTooFewNodes;
  if (std::ranges::min(members, {}, &MemberHandle::cards).cards > 1) {
    return "the ring uses several network cards of each node, and the reducers would use one; if only one "
           "leads to the other nodes, name it in NCCL_SOCKET_IFNAME";
  }
  return {};
}

void note_verdict(size_t nodes, bool has_connected) {
  const auto groups = declined_groups.lock();
  groups->erase(nodes);
  if (!has_connected) host::claim_name((*groups)[nodes] = host::datagram_socket(), name_of_declined(nodes));
}

bool has_this_node_declined(size_t nodes) { return host::is_claimed(name_of_declined(nodes)); }

void note_whether_pool_answered(bool answered) { pool_was_silent = !answered; }

}  // namespace allsum::nccl
