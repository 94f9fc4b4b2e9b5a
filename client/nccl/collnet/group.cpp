#include "client/nccl/collnet/group.hpp"

#include <future>

#include "client/nccl/plugin.hpp"
#include "common/base/text.hpp"
#include "common/net/thread.hpp"
#include "proto/types.hpp"

namespace allsum::nccl {
namespace {

// allsum_comm_destroy waits until the other nodes have their results, which is quick unless one is frozen.
// NCCL's teardown must not wait for a peer, so after five seconds it is left to finish in the background.
void destroy_without_hanging(allsum_comm* comm) {
  const auto done = std::make_shared<std::promise<void>>();
  std::thread destroyer;
  try {
    destroyer = net::start_thread("allsum-close", [comm, done] {
      allsum_comm_destroy(comm);
      done->set_value();
    });
  } catch (const std::exception&) {
    allsum_comm_abort(comm);
    allsum_comm_destroy(comm);
    return;
  }
  const bool finished = done->get_future().wait_for(std::chrono::seconds(5)) == std::future_status::ready;
  finished ? destroyer.join() : destroyer.detach();
}

[[noreturn]] void fall_back(const std::string& reason) {
  throw NcclError(abi::Result::kSystemError, "all nodes do without the reducers, because " + reason);
}

void check(allsum_status status) {
  if (status == ALLSUM_OK) return;
  const abi::Result result = status == ALLSUM_INVALID_ARGUMENT ? abi::Result::kInvalidArgument
                             : status == ALLSUM_MISMATCH       ? abi::Result::kInvalidUsage
                             : status == ALLSUM_SYSTEM_ERROR   ? abi::Result::kSystemError
                                                               : abi::Result::kRemoteError;
  throw NcclError(result, cat("an all-reduce through the reducers failed: ", allsum_last_error()));
}

// All members see the same handles and reach the same conclusion, so these checks need no vote.
void check_handles(std::span<const MemberHandle> members) {
  for (const MemberHandle& member : members) {
    Handle::read(&member.handle);
    if (member.handle.family == 0) fall_back("a node could not listen for the vote");
    const uint32_t mark = members.front().loopback_mark;
    if (mark != 0 && member.loopback_mark != 0 && member.loopback_mark != mark) {
      fall_back("each node has a pool of its own; name a shared one in ALLSUM_SERVERS");
    }
    if (member.tuning != members.front().tuning) {
      fall_back(
          "nodes differ in the length or the kind of ALLSUM_SERVERS, in ALLSUM_NCCL_MIN_BYTES or in "
          "ALLSUM_NCCL_REDUCER_LINK");
    }
  }
}

allsum_counters counters_of(const allsum_comm* comm) {
  allsum_counters counters{.size = sizeof counters};
  allsum_comm_counters(comm, &counters);
  return counters;
}

Objection judge_pool(const allsum_comm* comm, const TunerSettings& tuning) {
  const auto nodes = static_cast<uint64_t>(allsum_comm_world_size(comm));
  const auto in_use = static_cast<uint64_t>(counters_of(comm).reducers_in_use);
  if (!tuning.leaves_choice_to_vote(nodes) || tuning.beats_ring(nodes, in_use) ||
      config::variable("NCCL_ALGO"))
    return {};
  return cat("a ring of ", nodes, " nodes is at least as fast as the ", in_use, " in use");
}

}  // namespace

bool is_supported(int dtype, int op) {
  return dtype >= 0 && dtype <= ALLSUM_FLOAT8_E5M2 && op >= 0 && op <= ALLSUM_MIN;
}

Group::Group(GroupMember& self, std::span<const MemberHandle> members, int rank, const PoolSettings& settings)
    : comm_(nullptr, destroy_without_hanging) {
  check_handles(members);
  const Clock::time_point start = Clock::now();
  const std::string job = "nccl-" + to_hex(members.front().group);
  allsum_options options = ALLSUM_OPTIONS_INIT;
  options.rank = rank;
  options.world_size = static_cast<int>(members.size());
  options.job = job.c_str();
  options.wire = "exact";  // a caller of NCCL has not agreed to any rounding
  options.host_id = "";    // NCCL has already combined a node's GPUs
  options.join_timeout_seconds = settings.wait.count();
  allsum_comm* comm = nullptr;
  const Objection own = allsum_comm_create(&options, &comm) == ALLSUM_OK ? judge_pool(comm, settings.tuning)
                                                                         : allsum_last_error();
  comm_.reset(comm);

  const Seconds grace = Plugin::get().settings.peer_timeout;
  const Seconds others_may_wait = std::max<Seconds>(settings.wait - (Clock::now() - start), Seconds(0));
  if (const Objection objection = vote(self, members, own, others_may_wait + grace, grace)) {
    if (comm_) allsum_comm_abort(comm_.get());
    fall_back(*objection);
  }
  const allsum_counters counters = counters_of(comm);
  log_info(cat("node ", rank, " of ", members.size(), " joined ", job, " on ", counters.reducers_in_use,
               " of ", counters.reducers, " reducers"));
}

Group::CollRequest* Group::post(const void* in, void* out, size_t count, int dtype, int op) {
  if (!is_supported(dtype, op)) {
    throw std::invalid_argument(cat("the reducers do not know type ", dtype, " with operator ", op));
  }
  const std::lock_guard lock(mutex_);
  allsum_ticket ticket = 0;
  check(allsum_iallreduce(comm_.get(), in, out, count, static_cast<allsum_dtype>(dtype),
                          static_cast<allsum_op>(op), &ticket));
  last_ticket_ = ticket;
  return &requests_.emplace_back(
      CollRequest{this, ticket, count * proto::size_of(static_cast<proto::Dtype>(dtype))});
}

bool Group::test(CollRequest& pending) {
  const allsum_status status = allsum_test(comm_.get(), pending.ticket);
  if (status == ALLSUM_IN_PROGRESS) return false;
  check(status);
  const std::lock_guard lock(mutex_);
  requests_.remove_if([&](const CollRequest& request) { return &request == &pending; });
  return true;
}

void Group::release() {
  const std::lock_guard lock(mutex_);
  // Calls finish in order, so the last ticket tells whether any is unfinished. If none is, an abort would
  // only fail the last calls of a slower node.
  if (last_ticket_ != 0 && allsum_test(comm_.get(), last_ticket_) != ALLSUM_OK)
    allsum_comm_abort(comm_.get());
}

void Group::close() {
  release();
  const allsum_counters counters = counters_of(comm_.get());
  log_info(cat("left the reducers: calls=", counters.calls, " bytes_sent=", counters.bytes_sent,
               " bytes_received=", counters.bytes_received, " failovers=", counters.failovers));
}

}  // namespace allsum::nccl
