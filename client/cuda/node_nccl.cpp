#include "client/cuda/node_nccl.hpp"

#include <utility>

namespace allsum::cuda {
namespace {

constexpr auto kCheckInterval = std::chrono::milliseconds(20);
constexpr Seconds kCloseLimit{10};

ncclResult_t queue(const GpuCall& step, ncclComm_t comm, CUstream stream) {
  const void* send = pointer_to(step.send);
  void* recv = pointer_to(step.recv);
  const auto dtype = static_cast<ncclDataType_t>(step.dtype);
  const auto op = static_cast<ncclRedOp_t>(step.op);
  switch (step.kind) {
    case Kind::kAllReduce:
      return nccl().ncclAllReduce(send, recv, step.count, dtype, op, comm, stream);
    case Kind::kReduceScatter:
      return nccl().ncclReduceScatter(send, recv, step.count, dtype, op, comm, stream);
    case Kind::kAllGather:
      return nccl().ncclAllGather(send, recv, step.count, dtype, comm, stream);
    case Kind::kBroadcast:
      return nccl().ncclBroadcast(send, recv, step.count, dtype, step.root, comm, stream);
    case Kind::kReduce:
      return nccl().ncclReduce(send, recv, step.count, dtype, op, step.root, comm, stream);
    default:
      return ncclInvalidUsage;
  }
}

ncclResult_t state_of(ncclComm_t comm) {
  ncclResult_t state = ncclSuccess;
  const ncclResult_t asked = nccl().ncclCommGetAsyncError(comm, &state);
  return asked == ncclSuccess ? state : asked;
}

bool is_error(ncclResult_t result) { return result != ncclSuccess && result != ncclInProgress; }

}  // namespace

NodeNccl::NodeNccl(const Gpu& gpu, CallOutcomes& outcomes)
    : outcomes_(outcomes), thread_("allsum-nccl", std::bind_front(&NodeNccl::serve, this, std::cref(gpu))) {}

void NodeNccl::join(const CudaSettings& settings, const Topology& topology, const ncclUniqueId& id) {
  run_on_thread([&] {
    ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
    config.blocking = 0;
    if (settings.users_nccl) return split(settings, topology, config);
    const ncclResult_t result =
        nccl().ncclCommInitRankConfig(&comm_, topology.local_size(), id, topology.local_rank(), &config);
    await(comm_, result, "connect this node's GPUs", settings.join_timeout);  // wait: for the others to join
  });
}

// Only an abort frees a kernel whose peer has died. It destroys the communicator, so we split off our own.
void NodeNccl::split(const CudaSettings& settings, const Topology& topology, ncclConfig_t& config) {
  // NCCL may write the handle at any time until the split ends. If we stop waiting, its memory is leaked.
  auto child = std::make_unique<ncclComm_t>();
  const char* action = "split the given communicator";
  const ncclResult_t result =
      nccl().ncclCommSplit(settings.users_nccl, topology.node(), topology.local_rank(), child.get(), &config);
  try {
    await(settings.users_nccl, result, action, settings.join_timeout);  // wait: for the child's handle
  } catch (const GpuFailure&) {
    if (!is_error(result)) std::ignore = child.release();
    throw;
  }
  comm_ = *child;
  await(comm_, ncclSuccess, action, settings.join_timeout);  // wait: for the child to be ready
  int count = 0;
  // Before NCCL 2.26, a non-blocking parent points into this thread's memory until its next non-polling call.
  check(nccl().ncclCommCount(settings.users_nccl, &count), action);
  check(nccl().ncclCommCount(comm_, &count), action);
  require(count == topology.local_size(), "the given NCCL communicator has ", count, " of the ",
          topology.local_size(), " ranks of this node; it must have them all");
}

void NodeNccl::launch(std::span<const GpuCall> steps, CUstream stream, Seconds limit) {
  run_on_thread([&] {
    check(nccl().ncclGroupStart(), "start a group");
    ncclResult_t result = ncclSuccess;
    for (const GpuCall& step : steps) {
      if (!is_error(result)) result = queue(step, comm_, stream);
    }
    const ncclResult_t ended = nccl().ncclGroupEnd();
    if (!is_error(result)) result = ended;
    await(comm_, result, "launch a collective", limit);  // wait: for the kernel to be in the stream
  });
}

// Polls even after ncclSuccess, which ncclCommSplit returns while the split is still running.
void NodeNccl::await(ncclComm_t comm, ncclResult_t result, const char* action, Seconds limit) {
  thread_checker_.check();
  const PollBackoff backoff;
  while (!is_error(result) && (result = state_of(comm)) == ncclInProgress) {
    outcomes_.throw_if_failed();
    if (backoff.waited() > limit) {
      throw GpuFailure(ALLSUM_TIMED_OUT, "NCCL did not ", action, " within ", format_seconds(limit));
    }
    // Spin at first, since a launch takes less time than the shortest sleep.
    if (backoff.waited() < Seconds(100e-6)) {
      std::this_thread::yield();
    } else {
      backoff.sleep();
    }
  }
  check(result, action);
}

void NodeNccl::run_on_thread(const std::function<void()>& task) {
  std::unique_lock lock(mutex_);
  if (ended_) return;
  task_ = &task;
  changed_.notify_all();
  changed_.wait(lock, [this] { return !task_; });  // wait: for the NCCL thread to run the task
}

void NodeNccl::attempt(const std::function<void()>& task) {
  thread_checker_.check();
  if (outcomes_.failed()) return;
  try {
    task();
  } catch (const std::exception&) {
    outcomes_.fail(current_failure());
    // Abort now, so that a launch that timed out cannot reach the stream after its call has ended.
    if (comm_) abort();
  }
}

void NodeNccl::abort() {
  thread_checker_.check();
  if (outcomes_.failed()) outcomes_.wait_for_neighbours_to_exit();
  nccl().ncclCommAbort(std::exchange(comm_, nullptr));
}

void NodeNccl::serve(const Gpu& gpu, const std::stop_token& stop) {
  const Gpu::Scope scope(gpu);
  const std::function<void()> check_for_error = [this] {
    if (comm_) check(state_of(comm_), "go on");
  };
  std::unique_lock lock(mutex_);
  while (!ended_) {
    changed_.wait_for(lock, stop, kCheckInterval, [this] { return task_ != nullptr; });
    ended_ = stop.stop_requested();
    attempt(task_ ? *task_ : check_for_error);
    task_ = nullptr;
    if (outcomes_.failed()) ended_ = true;
    changed_.notify_all();
  }
  lock.unlock();
  if (!comm_) return;
  try {
    outcomes_.throw_if_failed();
    const ncclResult_t result = nccl().ncclCommFinalize(comm_);
    await(comm_, result, "finalize", kCloseLimit);  // wait: for NCCL to finalize
    nccl().ncclCommDestroy(comm_);
  } catch (const std::exception&) {
    abort();
  }
}

}  // namespace allsum::cuda
