// The C API. No exception gets past this file.
#include <allsum/allsum.h>

#include <algorithm>
#include <array>
#include <stdexcept>

#include "client/lib/boundary.hpp"
#include "client/lib/generations.hpp"
#include "client/lib/measure.hpp"
#include "client/lib/runtime/call_arguments.hpp"
#include "client/lib/runtime/log.hpp"
#include "common/config/launcher.hpp"
#include "common/host/host_id.hpp"
#include "common/host/run_socket.hpp"
#include "proto/limits.hpp"

namespace client = allsum::client;
namespace proto = allsum::proto;
using client::copy_out;
using client::copy_text;
using proto::Kind;

static_assert(ALLSUM_SYSTEM_ERROR == static_cast<int>(proto::Status::kSystemError));
static_assert(ALLSUM_FLOAT8_E5M2 == static_cast<int>(proto::Dtype::kFloat8E5M2));
static_assert(ALLSUM_AVG == static_cast<int>(proto::Op::kAvg));

namespace {

constinit thread_local client::FailureRecord last_failure;
// For allsum_comm_failure, so that asking about a communicator leaves `last_failure` as it is.
constinit thread_local client::FailureRecord queried_failure;

template <class Body>
allsum_status guarded(Body body) noexcept {
  try {
    return body();
  } catch (const std::exception& error) {
    const auto [status, text] = client::classify(error);
    last_failure = client::FailureRecord::of(status, text);
    return status;
  }
}

void require(bool condition, const char* problem) {
  if (!condition) throw std::invalid_argument(problem);
}

void require_usable(const allsum_comm* comm) {
  require(comm != nullptr, "the communicator is NULL");
  require(!comm->is_inherited(), "the communicator belongs to the process that this one was forked from");
}

client::FailureRecord record_of(const proto::Failure& failure, const client::CoreSettings& settings) {
  auto record = client::FailureRecord::of(static_cast<allsum_status>(failure.status), failure.text);
  // A peer may name ranks and reducers that this rank lacks, as when they disagree on the job.
  for (const uint16_t rank : failure.ranks) record.ranks[rank] = rank < settings.world_size;
  if (failure.reducer < settings.reducers.size())
    copy_text(settings.reducers[failure.reducer], record.reducer);
  record.call = failure.call;
  return record;
}

client::FailureRecord record_of(const allsum_comm* comm) {
  return comm->outcomes().has_failed() ? record_of(comm->outcomes().failure(), comm->settings())
                                       : client::FailureRecord();
}

allsum_status hand_over(client::Successor successor, const client::CoreSettings& settings,
                        allsum_comm** next) {
  if (successor.comm) allsum::host::report_generation(successor.comm->settings().generation);
  *next = successor.comm.release();
  if (successor.failure.status == proto::Status::kOk) return ALLSUM_OK;
  return (last_failure = record_of(successor.failure, settings)).status;
}

allsum_status regroup(allsum_comm* comm, client::Ballot::Wish wish, allsum_comm** next) {
  return guarded([&] {
    require(next != nullptr, "`next` is NULL");
    *next = nullptr;
    require_usable(comm);
    allsum::host::report_regrouping();
    return hand_over(client::regroup(*comm, wish), comm->settings(), next);
  });
}

allsum_status failure_of(const allsum_comm* comm) {
  last_failure = record_of(comm);
  if (last_failure.status == ALLSUM_PEER_LOST) allsum::host::note_lost_peer();
  return last_failure.status;
}

allsum_status post(allsum_comm* comm, const client::CallArguments& arguments, allsum_ticket* ticket) {
  return guarded([&] {
    require_usable(comm);
    require(ticket != nullptr, "`ticket` is NULL");
    const proto::Call call = to_call(arguments, comm->settings());
    if (comm->uses_pool()) allsum::host::report_pool_use();
    try {
      *ticket = comm->post(call, arguments.in, arguments.out);
    } catch (const std::bad_alloc&) {
      comm->abort();  // the call may be half posted, and this status promises that no buffer is in use
      throw;
    }
    return *ticket != 0 ? ALLSUM_OK : failure_of(comm);
  });
}

allsum_status outcome(allsum_comm* comm, allsum_ticket ticket, std::optional<allsum::Duration> limit) {
  return guarded([&] {
    require_usable(comm);
    const client::Outcomes& calls = comm->outcomes();
    require(ticket != 0 && ticket <= calls.posted_calls(), "the ticket is not one of this communicator's");
    const proto::Status status =
        limit == allsum::Duration::zero() ? calls.test(ticket) : calls.wait(ticket, limit);
    if (is_fatal(status)) return failure_of(comm);
    return status == proto::Status::kOk ? ALLSUM_OK : ALLSUM_IN_PROGRESS;
  });
}

allsum_status post_and_wait(allsum_comm* comm, const client::CallArguments& arguments) {
  allsum_ticket ticket = 0;
  const allsum_status status = post(comm, arguments, &ticket);
  return status == ALLSUM_OK ? outcome(comm, ticket, std::nullopt) : status;
}

}  // namespace

allsum_op allsum_op_on_wire(allsum_op op, allsum_wire wire) {
  const unsigned without_wire = static_cast<unsigned>(op) % (1U << client::OpOnWire::kOpBits);
  return static_cast<allsum_op>(without_wire | static_cast<unsigned>(wire) << client::OpOnWire::kOpBits);
}

allsum_status allsum_comm_create(const allsum_options* options, allsum_comm** comm) {
  return guarded([&] {
    require(comm != nullptr, "`comm` is NULL");
    *comm = nullptr;
    auto created =
        std::make_unique<allsum_comm>(client::read_runtime_settings(client::read_options(options)));
    if (!created->start()) return failure_of(created.get());
    allsum::host::report_creation();
    *comm = created.release();
    return ALLSUM_OK;
  });
}

allsum_status allsum_comm_create_from_env(allsum_comm** comm) { return allsum_comm_create(nullptr, comm); }

void allsum_comm_destroy(allsum_comm* comm) {
  if (comm == nullptr || comm->is_inherited()) return;
  comm->close();
  delete comm;
}

void allsum_comm_abort(allsum_comm* comm) {
  if (comm == nullptr || comm->is_inherited()) return;
  allsum::host::note_abort();
  comm->abort();
}

allsum_status allsum_comm_shrink(allsum_comm* ended, allsum_comm** next) {
  return regroup(ended, client::Ballot::kShrink, next);
}

allsum_status allsum_comm_regroup(allsum_comm* comm, allsum_comm** next) {
  return regroup(comm, client::Ballot::kStay, next);
}

allsum_status allsum_comm_leave(allsum_comm* comm) {
  allsum_comm* none = nullptr;
  return regroup(comm, client::Ballot::kLeave, &none);
}

allsum_status allsum_comm_join(const allsum_options* options, allsum_comm** comm) {
  return guarded([&] {
    require(comm != nullptr, "`comm` is NULL");
    *comm = nullptr;
    const client::RuntimeSettings settings = client::read_joiners_settings(client::read_options(options));
    allsum::host::report_regrouping();
    return hand_over(client::join(settings), settings, comm);
  });
}

allsum_status allsum_comm_exclude(allsum_comm* comm, const int* ranks, int count) {
  return guarded([&] {
    require_usable(comm);
    require(count >= 0 && (count == 0 || ranks != nullptr), "`ranks` is NULL or `count` is negative");
    proto::Ranks excluded;
    for (const int rank : std::span(ranks, static_cast<size_t>(count))) {
      if (rank < 0 || rank >= comm->settings().world_size || rank == comm->settings().rank)
        throw std::invalid_argument(allsum::cat("cannot exclude ", rank, ": it is not another of the ",
                                                comm->settings().world_size, " ranks"));
      excluded = union_of(excluded, {static_cast<uint16_t>(rank)});
    }
    if (!excluded.empty()) comm->exclude(excluded);
    return ALLSUM_OK;
  });
}

void allsum_report_generation(void) {
  guarded([] {
    allsum::host::report_regrouping();
    allsum::host::report_generation(0);
    return ALLSUM_OK;
  });
}

allsum_status allsum_comm_change(const allsum_comm* comm, allsum_change* change, int* gone, int capacity) {
  return guarded([&] {
    require_usable(comm);
    require(capacity >= 0 && (capacity == 0 || gone != nullptr), "`gone` is NULL or `capacity` is negative");
    const auto& [ranks, joined, last_call] = comm->change;
    const auto count = static_cast<int>(ranks.size());
    std::copy_n(ranks.begin(), std::min(count, capacity), gone);
    return copy_out<allsum_change>(
        {0, static_cast<int>(comm->settings().generation), count, joined, last_call}, change);
  });
}

int allsum_comm_rank(const allsum_comm* comm) { return comm != nullptr ? comm->settings().rank : -1; }
int allsum_comm_world_size(const allsum_comm* comm) {
  return comm != nullptr ? comm->settings().world_size : 0;
}

allsum_status allsum_allreduce(allsum_comm* comm, const void* in, void* out, size_t count, allsum_dtype dtype,
                               allsum_op op) {
  return post_and_wait(comm, {Kind::kAllReduce, in, out, count, dtype, op});
}
allsum_status allsum_reduce_scatter(allsum_comm* comm, const void* in, void* out, size_t count,
                                    allsum_dtype dtype, allsum_op op) {
  return post_and_wait(comm, {Kind::kReduceScatter, in, out, count, dtype, op});
}
allsum_status allsum_allgather(allsum_comm* comm, const void* in, void* out, size_t count,
                               allsum_dtype dtype) {
  return post_and_wait(comm, {Kind::kAllGather, in, out, count, dtype});
}
allsum_status allsum_broadcast(allsum_comm* comm, const void* in, void* out, size_t count, allsum_dtype dtype,
                               int root) {
  return post_and_wait(comm, {Kind::kBroadcast, in, out, count, dtype, ALLSUM_SUM, root});
}
allsum_status allsum_reduce(allsum_comm* comm, const void* in, void* out, size_t count, allsum_dtype dtype,
                            allsum_op op, int root) {
  return post_and_wait(comm, {Kind::kReduce, in, out, count, dtype, op, root});
}
allsum_status allsum_barrier(allsum_comm* comm) { return post_and_wait(comm, {Kind::kBarrier}); }

allsum_status allsum_iallreduce(allsum_comm* comm, const void* in, void* out, size_t count,
                                allsum_dtype dtype, allsum_op op, allsum_ticket* ticket) {
  return post(comm, {Kind::kAllReduce, in, out, count, dtype, op}, ticket);
}
allsum_status allsum_ireduce_scatter(allsum_comm* comm, const void* in, void* out, size_t count,
                                     allsum_dtype dtype, allsum_op op, allsum_ticket* ticket) {
  return post(comm, {Kind::kReduceScatter, in, out, count, dtype, op}, ticket);
}
allsum_status allsum_iallgather(allsum_comm* comm, const void* in, void* out, size_t count,
                                allsum_dtype dtype, allsum_ticket* ticket) {
  return post(comm, {Kind::kAllGather, in, out, count, dtype}, ticket);
}
allsum_status allsum_ibroadcast(allsum_comm* comm, const void* in, void* out, size_t count,
                                allsum_dtype dtype, int root, allsum_ticket* ticket) {
  return post(comm, {Kind::kBroadcast, in, out, count, dtype, ALLSUM_SUM, root}, ticket);
}
allsum_status allsum_ireduce(allsum_comm* comm, const void* in, void* out, size_t count, allsum_dtype dtype,
                             allsum_op op, int root, allsum_ticket* ticket) {
  return post(comm, {Kind::kReduce, in, out, count, dtype, op, root}, ticket);
}
allsum_status allsum_ibarrier(allsum_comm* comm, allsum_ticket* ticket) {
  return post(comm, {Kind::kBarrier}, ticket);
}

allsum_status allsum_test(allsum_comm* comm, allsum_ticket ticket) {
  return outcome(comm, ticket, allsum::Duration::zero());
}
allsum_status allsum_wait(allsum_comm* comm, allsum_ticket ticket) {
  return outcome(comm, ticket, std::nullopt);
}
allsum_status allsum_wait_for(allsum_comm* comm, allsum_ticket ticket, double seconds) {
  const std::chrono::duration<double> limit(seconds > 0 ? std::min(seconds, 1e9) : 0);
  return outcome(comm, ticket, std::chrono::ceil<allsum::Duration>(limit));
}

allsum_status allsum_comm_measure(allsum_comm* comm, double link_rate, size_t in_flight, double seconds,
                                  double* rate) {
  return guarded([&] {
    require_usable(comm);
    require(rate != nullptr, "`rate` is NULL");
    require(link_rate > 0, "`link_rate` must be above zero");
    require(in_flight >= 64 << 10 && in_flight <= 1 << 30, "`in_flight` must be from 64 KiB to 1 GiB");
    require(seconds > 0 && seconds <= 60, "`seconds` must be above zero and at most 60");
    const std::optional<double> measured =
        client::measure(*comm, link_rate, in_flight, allsum::Seconds(seconds));
    *rate = measured.value_or(0);
    return measured ? ALLSUM_OK : failure_of(comm);
  });
}

allsum_status allsum_comm_counters(const allsum_comm* comm, allsum_counters* counters) {
  return guarded([&] {
    require_usable(comm);
    return copy_out(comm->counters(), counters);
  });
}

allsum_status allsum_comm_reducer_counters(const allsum_comm* comm, int index,
                                           allsum_reducer_counters* counters) {
  return guarded([&] {
    require_usable(comm);
    const std::vector<allsum_reducer_counters> reducers = comm->reducer_counters();
    require(static_cast<size_t>(index) < reducers.size(), "`index` is outside the pool");
    return copy_out(reducers[static_cast<size_t>(index)], counters);
  });
}

allsum_status allsum_comm_failure(const allsum_comm* comm, allsum_failure* failure, int* ranks,
                                  int capacity) {
  return guarded([&] {
    if (comm == nullptr) return last_failure.report(failure, ranks, capacity);
    require_usable(comm);
    queried_failure = record_of(comm);
    return queried_failure.report(failure, ranks, capacity);
  });
}

const char* allsum_last_error(void) { return last_failure.text.data(); }

const char* allsum_status_name(allsum_status status) {
  constexpr std::array kNames = {"ok",        "in progress", "invalid argument", "refused", "mismatch",
                                 "peer lost", "pool lost",   "timed out",        "aborted", "system error"};
  return static_cast<size_t>(status) < kNames.size() ? kNames[status] : "unknown status";
}

const char* allsum_version(void) { return ALLSUM_VERSION; }

const char* allsum_host_id(void) {
  static constinit thread_local std::array<char, 32> name{};
  guarded([] {
    copy_text(allsum::host::name_of_this_place(), name);
    return ALLSUM_OK;
  });
  return name.data();
}

const char* allsum_launch_id(void) {
  static constinit thread_local std::array<char, proto::kMaxJobName + 1> name{};
  guarded([] {
    copy_text(allsum::config::job_from_environment().value_or(""), name);
    return ALLSUM_OK;
  });
  return name.data();
}

void allsum_warn_of_unknown_variables(void) {
  guarded([] {
    client::warn_of_unknown_variables();
    return ALLSUM_OK;
  });
}

void allsum_set_log_callback(allsum_log_callback callback, void* user) {
  client::set_log_callback(callback, user);
}
