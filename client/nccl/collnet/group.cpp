#include "client/nccl/collnet/group.hpp"

#include <future>

#include "client/lib/wire_choice.hpp"
#include "client/nccl/collnet/decline.hpp"
#include "client/nccl/collnet/narrowing.hpp"
#include "client/nccl/collnet/race.hpp"
#include "client/nccl/plugin.hpp"
#include "common/base/text.hpp"
#include "common/config/launcher.hpp"
#include "common/net/thread.hpp"
#include "proto/types.hpp"

namespace allsum::nccl {
namespace {

// For each step of connecting. NCCL cannot interrupt that, and a node that is later only costs the reducers.
constexpr Seconds kLongestStep(60);

// NCCL gives the plugin only the node's number in one communicator. The launcher's is merely shown to users,
// so a bad one is no error.
std::optional<int> launchers_rank() try {
  const auto placement = config::placement_from_environment();
  return placement ? std::optional(placement->rank) : std::nullopt;
} catch (const std::invalid_argument&) {
  return std::nullopt;
}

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

void check(allsum_status status) {
  if (status == ALLSUM_OK) return;
  const abi::Result result = status == ALLSUM_INVALID_ARGUMENT ? abi::Result::kInvalidArgument
                             : status == ALLSUM_MISMATCH       ? abi::Result::kInvalidUsage
                             : status == ALLSUM_SYSTEM_ERROR   ? abi::Result::kSystemError
                                                               : abi::Result::kRemoteError;
  throw NcclError(result, cat("an all-reduce through the reducers failed: ", allsum_last_error()));
}

allsum_counters counters_of(const allsum_comm* comm) {
  allsum_counters counters{.size = sizeof counters};
  allsum_comm_counters(comm, &counters);
  return counters;
}

// A pool on 127.0.0.1 shares no link with the nodes, and is there to be tried.
bool needs_race(std::span<const MemberHandle> members) {
  return members.front().tuning.algo != AlgoChoice::kForces &&
         std::ranges::count(members, 0U, &MemberHandle::loopback_mark) != 0;
}

}  // namespace

bool is_supported(int dtype, int op) {
  return dtype >= 0 && dtype <= ALLSUM_FLOAT8_E5M2 && op >= 0 && op <= ALLSUM_MIN;
}

Group::Group(GroupMember& self, std::span<const MemberHandle> members, int rank)
    : comm_(nullptr, destroy_without_hanging) {
  if (const Objection reason = find_reason_to_decline(members)) throw Declined(*reason);
  const Clock::time_point start = Clock::now();
  const Seconds wait(std::ranges::min(members, {}, &MemberHandle::pool_wait_seconds).pool_wait_seconds);
  const Seconds step = std::min(kLongestStep, Plugin::get().settings.peer_timeout);
  const std::string job = "nccl-" + to_hex(members.front().group);
  Objection own = join(job, rank, members.size(), wait);
  try {
    if (!own && needs_race(members))
      own = race_the_ring(comm_.get(), self, members, place_among(members, self), step);
  } catch (const std::exception& error) {
    own = cat("the pool could not be measured: ", error.what());
    allsum_comm_abort(comm_.get());
  }

  const Seconds others_may_wait = std::max<Seconds>(wait - (Clock::now() - start), Seconds(0));
  if (const Objection objection = vote(self, members, own, others_may_wait + step, step)) {
    allsum_comm_abort(comm_.get());
    throw Declined(*objection);
  }
  wire_ = wire_of_group(members);
  const allsum_counters counters = counters_of(comm_.get());
  log_info(cat("node ", rank, " of ", members.size(), " joined ", job, " on ", counters.reducers_in_use,
               " of ", counters.reducers, " reducers, with the ", name_of(wire_), " wire"));
}

Objection Group::join(const std::string& job, int rank, size_t nodes, Seconds wait) {
  const NetSettings& limits = Plugin::get().settings;
  allsum_options options = ALLSUM_OPTIONS_INIT;
  options.rank = rank;
  options.world_size = static_cast<int>(nodes);
  options.job = job.c_str();
  options.launch = allsum_launch_id();
  const std::optional<int> global_rank = launchers_rank();
  if (global_rank) options.global_rank = &*global_rank;
  options.wire = "exact";  // each slice names its own, since its size is not that of the user's call
  options.host_id = "";    // NCCL has already combined a node's GPUs
  options.join_timeout_seconds = wait.count();
  options.timeout_seconds = limits.late_timeout.count();
  if (!kSettings.host_silence.text()) options.host_silence_seconds = limits.peer_timeout.count();
  allsum_comm* comm = nullptr;
  const bool has_joined = allsum_comm_create(&options, &comm) == ALLSUM_OK;
  comm_.reset(comm);
  note_whether_pool_answered(has_joined);
  return has_joined ? Objection() : allsum_last_error();
}

Group::CollRequest* Group::post(const void* in, void* out, size_t count, int dtype, int op) {
  if (!is_supported(dtype, op)) {
    throw std::invalid_argument(cat("the reducers do not know type ", dtype, " with operator ", op));
  }
  const auto type = static_cast<proto::Dtype>(dtype);
  const proto::Wire wire = wire_of_slice(wire_, count, type, static_cast<proto::Op>(op));
  const std::lock_guard lock(mutex_);
  allsum_ticket ticket = 0;
  check(allsum_iallreduce(comm_.get(), in, out, count, static_cast<allsum_dtype>(dtype),
                          client::op_on_wire(static_cast<proto::Op>(op), wire), &ticket));
  last_ticket_ = ticket;
  return &requests_.emplace_back(CollRequest{this, ticket, count * size_of(type)});
}

bool Group::test(CollRequest& pending) {
  const allsum_status status = allsum_test(comm_.get(), pending.ticket);
  if (status == ALLSUM_IN_PROGRESS) {
    check_pool_is_left();
    return false;
  }
  without_pool_ = {};
  check(status);
  const std::lock_guard lock(mutex_);
  requests_.remove_if([&](const CollRequest& request) { return &request == &pending; });
  return true;
}

// A late node is waited for without limit, but a pool that has gone is like a host that has.
void Group::check_pool_is_left() {
  constexpr std::chrono::seconds kInterval(1);
  if (Clock::now() - last_check_ < kInterval) return;
  last_check_ = Clock::now();
  without_pool_ = counters_of(comm_.get()).reducers_in_use == 0 ? without_pool_ + kInterval : Seconds(0);
  const Seconds limit = Plugin::get().settings.peer_timeout;
  if (without_pool_ <= limit || kSettings.timeout.text()) return;
  allsum_comm_abort(comm_.get());
  throw NcclError(abi::Result::kRemoteError, cat("no reducer has served all nodes for ",
                                                 format_seconds(limit), " (ALLSUM_NET_TIMEOUT)"));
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
