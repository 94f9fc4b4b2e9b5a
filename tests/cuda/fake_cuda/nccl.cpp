// NCCL's functions. On a non-blocking communicator nothing happens until ncclCommGetAsyncError has been asked
// a few times, so a caller that does not wait for it gets its work out of order.
#include <cuda_runtime.h>
#pragma GCC visibility push(default)
#include <nccl.h>
#pragma GCC visibility pop

#include <algorithm>
#include <cstring>
#include <optional>
#include <random>

#include "common/reduce/reduce.hpp"
#include "tests/cuda/fake_cuda/clique.hpp"
#include "tests/cuda/fake_cuda/runtime.hpp"

using namespace allsum;
using namespace allsum::fake_cuda;

struct ncclComm {
  ncclComm(const std::string& name, int size, int rank, Device& owner, const ncclConfig_t* config)
      : device(owner), clique(name, size, rank, owner), blocking(!config || config->blocking != 0) {
    device.count(&Activity::objects, 1);
  }
  ~ncclComm() {
    while (kernels.use_count() > 1) std::this_thread::sleep_for(std::chrono::microseconds(200));
    const std::lock_guard lock(last_kernel);
    device.count(&Activity::objects, -1);
  }

  // Defers `work` to a later poll, or runs it now if the communicator is blocking.
  ncclResult_t start(std::function<void()> work) {
    deferred.push_back(std::move(work));
    polls_left = 2;
    if (!blocking) return ncclInProgress;
    while (poll() == ncclInProgress) std::this_thread::sleep_for(std::chrono::microseconds(100));
    return ncclSuccess;
  }

  ncclResult_t poll() {
    if (!clique.all_joined()) return ncclInProgress;
    if (polls_left > 0) {
      --polls_left;
      return ncclInProgress;
    }
    for (const auto& work : std::exchange(deferred, {})) work();
    return ncclSuccess;
  }

  // As in NCCL, a communicator's kernels run in the order of their calls, whatever their streams.
  void queue(CUstream stream, std::function<void()> kernel) {
    stream->queue(Work::kCollective, [this, turn = queued++, kernel = std::move(kernel), alive = kernels] {
      while (finished < turn && !device.faulted) std::this_thread::sleep_for(std::chrono::microseconds(100));
      const std::lock_guard running(last_kernel);
      if (!device.faulted) kernel();
      ++finished;
    });
  }

  Device& device;
  Clique clique;
  bool blocking;
  int polls_left = 0;
  int splits = 0;
  uint64_t queued = 0;
  std::atomic<uint64_t> finished = 0;
  std::vector<std::function<Clique::Transfer()>> grouped;  // sends and receives, which make one kernel
  bool tied_to_splitter = false;  // to the thread that split it, as in NCCL 2.19 to 2.25
  std::vector<std::function<void()>> deferred;
  std::shared_ptr<int> kernels = std::make_shared<int>();  // each queued kernel holds a reference
  std::mutex last_kernel;                                  // held by the running kernel
};

namespace {

thread_local int group_depth = 0;
thread_local std::vector<std::pair<ncclComm*, std::function<void()>>> group;

struct Buffers {
  const std::byte* send;
  std::byte* recv;
};

// Sizes of 0 mark a buffer that this rank does not use. In place, `recv` is `send` + `shift`.
ncclResult_t launch(ncclComm* comm, CUstream given, const void* send, size_t send_bytes, void* recv,
                    size_t recv_bytes, ptrdiff_t shift, const std::function<void(Buffers)>& kernel) {
  if (!comm) return ncclInvalidArgument;
  comm->device.count(&Activity::nccl_calls, 1);
  if (comm->polls_left > 0) misuse("a call on an NCCL communicator that is still in progress");
  const auto from = reinterpret_cast<CUdeviceptr>(send);
  const auto to = reinterpret_cast<CUdeviceptr>(recv);
  const bool overlap = send_bytes > 0 && recv_bytes > 0 && from < to + recv_bytes && to < from + send_bytes;
  if (overlap && to != from + shift) misuse("NCCL's buffers overlap and are not in place");
  const auto body = [=] {
    const auto find = [&](CUdeviceptr address, size_t bytes) {
      return bytes > 0 ? contents(comm->device, Memory::kDevice, address, bytes) : nullptr;
    };
    kernel({find(from, send_bytes), find(to, recv_bytes)});
  };
  ncclGroupStart();
  group.emplace_back(comm, [=, stream = comm->device.resolve(given)] { comm->queue(stream, body); });
  return ncclGroupEnd();
}

ncclResult_t transfer(ncclComm* comm, CUstream given, const void* buffer, size_t bytes, int peer,
                      bool sends) {
  if (!comm || peer < 0 || peer >= comm->clique.size) return ncclInvalidArgument;
  if (bytes == 0) return ncclSuccess;
  comm->device.count(&Activity::nccl_calls, 1);
  comm->grouped.emplace_back([=] {
    std::byte* memory = contents(comm->device, Memory::kDevice, reinterpret_cast<CUdeviceptr>(buffer), bytes);
    return Clique::Transfer{peer, sends ? memory : nullptr, memory, bytes};
  });
  ncclGroupStart();
  group.emplace_back(comm, [=, stream = comm->device.resolve(given)] {
    if (comm->grouped.empty()) return;
    comm->queue(stream, [comm, grouped = std::exchange(comm->grouped, {})] {
      std::vector<Clique::Transfer> all(grouped.size());
      std::ranges::transform(grouped, all.begin(), [](const auto& find) { return find(); });
      comm->clique.transfer(std::move(all));
    });
  });
  return ncclGroupEnd();
}

size_t bytes_of(size_t count, ncclDataType_t type) {
  return count * size_of(static_cast<proto::Dtype>(type));
}

void reduce_among(Clique& clique, Buffers buffers, size_t bytes, ncclDataType_t type, ncclRedOp_t op) {
  clique.share(buffers.send, bytes, [&](auto inputs, size_t offset, size_t piece) {
    if (!buffers.recv) return;
    reduce::fold(static_cast<proto::Dtype>(type), static_cast<proto::Op>(op), inputs, buffers.recv + offset,
                 piece / bytes_of(1, type));
  });
}

}  // namespace

// NOLINTBEGIN(readability-inconsistent-declaration-parameter-name)
const char* ncclGetErrorString(ncclResult_t) { return "an error of the fake CUDA"; }
const char* ncclGetLastError(ncclComm_t) { return ""; }

ncclResult_t ncclGetUniqueId(ncclUniqueId* id) {
  std::random_device random;
  *id = {};
  std::snprintf(id->internal, sizeof id->internal, "/allsum-fake-cuda-%x%x", random(), random());
  return ncclSuccess;
}

ncclResult_t ncclCommInitRankConfig(ncclComm_t* comm, int size, ncclUniqueId id, int rank,
                                    ncclConfig_t* config) {
  if (id.internal[0] != '/') return ncclInvalidArgument;
  *comm = new ncclComm(id.internal, size, rank, current_device(), config);
  (*comm)->device.count(&Activity::nccl_calls, 1);
  return (*comm)->start([] {});
}

// Unlike NCCL's other calls, it never gives ncclInProgress.
ncclResult_t ncclCommSplit(ncclComm_t comm, int color, int key, ncclComm_t* child, ncclConfig_t* config) {
  *child = nullptr;
  comm->tied_to_splitter = !comm->blocking;
  comm->start([=, settings = config ? std::optional(*config) : std::nullopt] {
    const std::array mine = {color, key};
    int size = 0;
    int rank = 0;
    comm->clique.share(reinterpret_cast<const std::byte*>(&mine), sizeof mine, [&](auto all, size_t, size_t) {
      for (const std::byte* box : all) {
        const auto* other = reinterpret_cast<const int*>(box);
        size += other[0] == color;
        rank += other[0] == color && other[1] < key;
      }
    });
    const std::string name =
        comm->clique.name + "-" + std::to_string(comm->splits++) + "-" + std::to_string(color);
    if (color == NCCL_SPLIT_NOCOLOR) return;
    *child = new ncclComm(name, size, rank, comm->device, settings ? &*settings : nullptr);
    (*child)->start([] {});
  });
  return ncclSuccess;
}

ncclResult_t ncclCommCount(ncclComm_t comm, int* size) {
  if (!comm) return ncclInvalidArgument;
  comm->tied_to_splitter = false;
  *size = comm->clique.size;
  return ncclSuccess;
}

ncclResult_t ncclCommUserRank(ncclComm_t comm, int* rank) {
  *rank = comm->clique.rank;
  return ncclSuccess;
}

ncclResult_t ncclCommCuDevice(ncclComm_t comm, int* ordinal) {
  *ordinal = comm->device.ordinal();
  return ncclSuccess;
}

ncclResult_t ncclCommGetAsyncError(ncclComm_t comm, ncclResult_t* state) {
  if (!comm) return ncclInvalidArgument;
  // Torch's watchdog asks from a thread of its own, and a blocking communicator has nothing deferred.
  *state = comm->device.nccl_broken ? ncclSystemError : comm->blocking ? ncclSuccess : comm->poll();
  return ncclSuccess;
}

ncclResult_t ncclCommFinalize(ncclComm_t comm) {
  return comm->start([] {});
}

ncclResult_t ncclCommDestroy(ncclComm_t comm) {
  if (!comm->deferred.empty()) misuse("a communicator was destroyed while still in progress");
  if (comm->tied_to_splitter) misuse("a communicator still points into the thread that split it");
  delete comm;
  return ncclSuccess;
}

ncclResult_t ncclCommAbort(ncclComm_t comm) {
  comm->clique.abort();
  comm->deferred.clear();
  return ncclCommDestroy(comm);
}

ncclResult_t ncclGroupStart() {
  ++group_depth;
  return ncclSuccess;
}

ncclResult_t ncclGroupEnd() {
  if (group_depth == 0) return ncclInvalidUsage;
  ncclResult_t result = ncclSuccess;
  if (--group_depth > 0) return result;
  for (auto& [comm, work] : std::exchange(group, {})) result = comm->start(std::move(work));
  return result;
}

ncclResult_t ncclAllReduce(const void* send, void* recv, size_t count, ncclDataType_t type, ncclRedOp_t op,
                           ncclComm_t comm, cudaStream_t stream) {
  const size_t bytes = bytes_of(count, type);
  return launch(comm, stream, send, bytes, recv, bytes, 0,
                [=](Buffers buffers) { reduce_among(comm->clique, buffers, bytes, type, op); });
}

ncclResult_t ncclReduce(const void* send, void* recv, size_t count, ncclDataType_t type, ncclRedOp_t op,
                        int root, ncclComm_t comm, cudaStream_t stream) {
  const size_t bytes = bytes_of(count, type);
  return launch(comm, stream, send, bytes, recv, root == comm->clique.rank ? bytes : 0, 0,
                [=](Buffers buffers) { reduce_among(comm->clique, buffers, bytes, type, op); });
}

ncclResult_t ncclReduceScatter(const void* send, void* recv, size_t count, ncclDataType_t type,
                               ncclRedOp_t op, ncclComm_t comm, cudaStream_t stream) {
  const size_t bytes = bytes_of(count, type);
  Clique& clique = comm->clique;
  const auto shift = static_cast<ptrdiff_t>(bytes * clique.rank);
  return launch(comm, stream, send, bytes * clique.size, recv, bytes, shift, [=, &clique](Buffers buffers) {
    for (int rank = 0; rank < clique.size; ++rank) {
      reduce_among(clique, {buffers.send + bytes * rank, rank == clique.rank ? buffers.recv : nullptr}, bytes,
                   type, op);
    }
  });
}

ncclResult_t ncclAllGather(const void* send, void* recv, size_t count, ncclDataType_t type, ncclComm_t comm,
                           cudaStream_t stream) {
  const size_t bytes = bytes_of(count, type);
  Clique& clique = comm->clique;
  const auto shift = -static_cast<ptrdiff_t>(bytes * clique.rank);
  return launch(comm, stream, send, bytes, recv, bytes * clique.size, shift, [=, &clique](Buffers buffers) {
    clique.share(buffers.send, bytes, [&](auto all, size_t offset, size_t piece) {
      for (size_t rank = 0; rank < all.size(); ++rank)
        std::memcpy(buffers.recv + bytes * rank + offset, all[rank], piece);
    });
  });
}

ncclResult_t ncclBroadcast(const void* send, void* recv, size_t count, ncclDataType_t type, int root,
                           ncclComm_t comm, cudaStream_t stream) {
  const size_t bytes = bytes_of(count, type);
  return launch(comm, stream, send, root == comm->clique.rank ? bytes : 0, recv, bytes, 0,
                [=](Buffers buffers) {
                  comm->clique.share(buffers.send, bytes, [&](auto all, size_t offset, size_t piece) {
                    std::memcpy(buffers.recv + offset, all[root], piece);
                  });
                });
}

ncclResult_t ncclBcast(void* buffer, size_t count, ncclDataType_t type, int root, ncclComm_t comm,
                       cudaStream_t stream) {
  return ncclBroadcast(buffer, buffer, count, type, root, comm, stream);
}

ncclResult_t ncclSend(const void* send, size_t count, ncclDataType_t type, int peer, ncclComm_t comm,
                      cudaStream_t stream) {
  return transfer(comm, stream, send, bytes_of(count, type), peer, true);
}

ncclResult_t ncclRecv(void* recv, size_t count, ncclDataType_t type, int peer, ncclComm_t comm,
                      cudaStream_t stream) {
  return transfer(comm, stream, recv, bytes_of(count, type), peer, false);
}

#if NCCL_VERSION_CODE >= NCCL_VERSION(2, 28, 0)
ncclResult_t ncclAlltoAll(const void* send, void* recv, size_t count, ncclDataType_t type, ncclComm_t comm,
                          cudaStream_t stream) {
  const size_t bytes = bytes_of(count, type);
  ncclGroupStart();
  for (int peer = 0; peer < comm->clique.size; ++peer) {
    ncclSend(static_cast<const std::byte*>(send) + bytes * peer, count, type, peer, comm, stream);
    ncclRecv(static_cast<std::byte*>(recv) + bytes * peer, count, type, peer, comm, stream);
  }
  return ncclGroupEnd();
}
#endif
// NOLINTEND(readability-inconsistent-declaration-parameter-name)
