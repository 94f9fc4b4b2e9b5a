// The C API: checks the arguments, and turns exceptions into statuses.
#include <allsum/cuda.h>

#include <algorithm>
#include <limits>

#include "client/cuda/generations.hpp"
#include "client/lib/wire_choice.hpp"

namespace allsum::cuda {
namespace {

constinit thread_local client::FailureRecord last_failure;

template <class Body>
allsum_status guarded(const Body& body) noexcept {
  try {
    return body();
  } catch (const std::exception&) {
    last_failure = current_failure();
    return last_failure.status;
  }
}

GpuCommunicator& checked(allsum_cuda_comm* comm) {
  require(comm != nullptr, "the communicator is null");
  return *comm;
}

template <class Make>
allsum_status hand_over(allsum_cuda_comm** comm, const Make& make) {
  return guarded([&] {
    require(comm != nullptr, "the place for the communicator is null");
    *comm = nullptr;
    *comm = make().release();
    return ALLSUM_OK;
  });
}

allsum_status queue(Kind kind, const void* send, void* recv, size_t count, int dtype, int op, int root,
                    allsum_cuda_comm* comm, CUstream stream) {
  return guarded([&] {
    require(dtype >= 0 && dtype < std::ssize(proto::kDtypeNames), "there is no element type ", dtype);
    const auto asked = client::OpOnWire::of(op);
    GpuCall call{kind, address_of(send), address_of(recv), count, static_cast<Dtype>(dtype), asked.op, root};
    GpuCommunicator& owner = checked(comm);
    call.wire =
        choose_wire(owner.settings().wire, kind, call.dtype, asked, count, owner.topology().world_size());
    owner.queue(call, stream);
    return ALLSUM_OK;
  });
}

}  // namespace
}  // namespace allsum::cuda

using namespace allsum::cuda;

allsum_status allsum_cuda_comm_create(const allsum_options* options, const allsum_cuda_options* cuda_options,
                                      allsum_cuda_comm** comm) {
  return hand_over(comm, [&] {
    auto created = std::make_unique<allsum_cuda_comm>(read_settings(options, cuda_options));
    created->create();
    return created;
  });
}

allsum_status allsum_cuda_comm_create_from_env(allsum_cuda_comm** comm) {
  return allsum_cuda_comm_create(nullptr, nullptr, comm);
}

void allsum_cuda_comm_destroy(allsum_cuda_comm* comm) { delete comm; }

void allsum_cuda_comm_abort(allsum_cuda_comm* comm) {
  if (!comm) return;
  guarded([&] {
    comm->outcomes().set_exit_on_failure(false);
    comm->abort(GpuFailure(ALLSUM_ABORTED, "the communicator was aborted"));
    return ALLSUM_OK;
  });
}

allsum_status allsum_cuda_comm_error(allsum_cuda_comm* comm) {
  return guarded([&] {
    checked(comm).outcomes().throw_if_failed();
    return ALLSUM_OK;
  });
}

allsum_status allsum_cuda_comm_failure(allsum_cuda_comm* comm, allsum_failure* failure, int* ranks,
                                       int capacity) {
  return guarded([&] {
    const bool is_healthy = comm && allsum_cuda_comm_error(comm) == ALLSUM_OK;
    return (is_healthy ? allsum::client::kNoFailure : last_failure).report(failure, ranks, capacity);
  });
}

void allsum_cuda_comm_set_exit_on_failure(allsum_cuda_comm* comm, int enabled) {
  if (comm) comm->outcomes().set_exit_on_failure(enabled != 0);
}

int allsum_cuda_comm_rank(const allsum_cuda_comm* comm) { return comm ? comm->topology().rank() : -1; }

int allsum_cuda_comm_world_size(const allsum_cuda_comm* comm) {
  return comm ? comm->topology().world_size() : 0;
}

allsum_status allsum_cuda_allreduce(const void* send, void* recv, size_t count, int dtype, int op,
                                    allsum_cuda_comm* comm, CUstream stream) {
  return queue(Kind::kAllReduce, send, recv, count, dtype, op, 0, comm, stream);
}

allsum_status allsum_cuda_reduce_scatter(const void* send, void* recv, size_t count, int dtype, int op,
                                         allsum_cuda_comm* comm, CUstream stream) {
  return queue(Kind::kReduceScatter, send, recv, count, dtype, op, 0, comm, stream);
}

allsum_status allsum_cuda_allgather(const void* send, void* recv, size_t count, int dtype,
                                    allsum_cuda_comm* comm, CUstream stream) {
  return queue(Kind::kAllGather, send, recv, count, dtype, ALLSUM_SUM, 0, comm, stream);
}

allsum_status allsum_cuda_broadcast(const void* send, void* recv, size_t count, int dtype, int root,
                                    allsum_cuda_comm* comm, CUstream stream) {
  return queue(Kind::kBroadcast, send, recv, count, dtype, ALLSUM_SUM, root, comm, stream);
}

allsum_status allsum_cuda_reduce(const void* send, void* recv, size_t count, int dtype, int op, int root,
                                 allsum_cuda_comm* comm, CUstream stream) {
  return queue(Kind::kReduce, send, recv, count, dtype, op, root, comm, stream);
}

allsum_ticket allsum_cuda_last_ticket(const allsum_cuda_comm* comm) {
  return comm ? comm->outcomes().accepted() : 0;
}

allsum_status allsum_cuda_test(allsum_cuda_comm* comm, allsum_ticket ticket) {
  return allsum_cuda_wait_for(comm, ticket, 0);
}

allsum_status allsum_cuda_wait(allsum_cuda_comm* comm, allsum_ticket ticket) {
  return allsum_cuda_wait_for(comm, ticket, std::numeric_limits<double>::infinity());
}

allsum_status allsum_cuda_wait_for(allsum_cuda_comm* comm, allsum_ticket ticket, double seconds) {
  return guarded([&] {
    require(seconds >= 0, "the time to wait is negative or not a number");
    return checked(comm).outcomes().wait(ticket, allsum::Seconds(seconds)) ? ALLSUM_OK : ALLSUM_IN_PROGRESS;
  });
}

allsum_status allsum_cuda_comm_shrink(allsum_cuda_comm* ended, allsum_cuda_comm** next) {
  return hand_over(next, [&] { return shrink(checked(ended)); });
}

allsum_status allsum_cuda_comm_regroup(allsum_cuda_comm* comm, allsum_cuda_comm** next) {
  return hand_over(next, [&] { return regroup(checked(comm)); });
}

allsum_status allsum_cuda_comm_leave(allsum_cuda_comm* comm) {
  return guarded([&] {
    leave(checked(comm));
    return ALLSUM_OK;
  });
}

allsum_status allsum_cuda_comm_join(const allsum_options* options, const allsum_cuda_options* cuda_options,
                                    allsum_cuda_comm** comm) {
  return hand_over(comm, [&] { return join(read_settings(options, cuda_options, /*is_joiner=*/true)); });
}

allsum_status allsum_cuda_comm_exclude(allsum_cuda_comm* comm, const int* ranks, int count) {
  return guarded([&] {
    require(count >= 0 && (count == 0 || ranks != nullptr), "`ranks` is NULL or `count` is negative");
    exclude(checked(comm), {ranks, static_cast<size_t>(count)});
    return ALLSUM_OK;
  });
}

allsum_status allsum_cuda_comm_change(const allsum_cuda_comm* comm, allsum_change* change, int* gone,
                                      int capacity) {
  return guarded([&] {
    require(comm != nullptr, "the communicator is null");
    require(capacity >= 0 && (capacity == 0 || gone != nullptr), "`gone` is NULL or `capacity` is negative");
    const auto& [generation, ranks, joined, last_call] = comm->change();
    const auto count = static_cast<int>(ranks.size());
    std::copy_n(ranks.begin(), std::min(count, capacity), gone);
    return allsum::client::copy_out<allsum_change>({0, generation, count, joined, last_call}, change);
  });
}

allsum_status allsum_cuda_comm_counters(allsum_cuda_comm* comm, allsum_cuda_counters* counters) {
  return guarded([&] { return allsum::client::copy_out(checked(comm).counters(), counters); });
}

const allsum_comm* allsum_cuda_comm_network(const allsum_cuda_comm* comm) {
  return comm ? comm->rail() : nullptr;
}

const char* allsum_cuda_last_error(void) { return last_failure.text.data(); }
