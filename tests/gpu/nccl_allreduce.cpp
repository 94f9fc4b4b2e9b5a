// An ordinary NCCL program, which knows nothing of allsum: one rank, on GPU 0, checking its all-reduces.
// It takes RANK, WORLD_SIZE and RENDEZVOUS, a file for NCCL's id, and prints the bytes that it all-reduced.
// main() lists what it can be asked for.
#include <cuda_runtime.h>
#include <nccl.h>

#include <algorithm>
#include <chrono>
#include <cmath>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <numeric>
#include <string>
#include <thread>
#include <vector>

namespace {

[[noreturn]] void fail(const std::string& reason) {
  fprintf(stderr, "nccl-allreduce: %s\n", reason.c_str());
  std::_Exit(1);
}

void check(cudaError_t error) {
  if (error != cudaSuccess) fail(cudaGetErrorString(error));
}

void check(ncclResult_t result) {
  if (result != ncclSuccess && result != ncclInProgress) fail(ncclGetErrorString(result));
}

std::string variable(const char* name) {
  const char* value = std::getenv(name);
  if (value == nullptr) fail(std::string(name) + " is not set");
  return value;
}

// Never zero, so that every byte has to cross the wire.
int value_at(int rank, size_t position) {
  return static_cast<int>(position * (2 * rank + 3) % 1009) + rank + 1;
}

class Rank {
 public:
  explicit Rank(bool blocking) : members_(static_cast<size_t>(ranks_)) {
    std::iota(members_.begin(), members_.end(), 0);
    config_.blocking = blocking ? 1 : 0;
    check(cudaSetDevice(0));
    check(cudaStreamCreate(&stream_));
    ncclUniqueId id;
    const std::string path = variable("RENDEZVOUS");
    if (rank_ == 0) {
      check(ncclGetUniqueId(&id));
      std::ofstream(path + ".draft").write(id.internal, sizeof id);
      std::filesystem::rename(path + ".draft", path);
    }
    for (int tries = 0; !std::ifstream(path).read(id.internal, sizeof id); ++tries) {
      if (tries == 6000) fail("rank 0 did not start");
      std::this_thread::sleep_for(std::chrono::milliseconds(10));
    }
    settle(ncclCommInitRankConfig(&comm_, ranks_, id, rank_, &config_));
  }

  // Goes on in a child that has the first `count` ranks. The others give no colour, and make no more calls.
  void split(int count) {
    ncclComm_t child = nullptr;
    settle(ncclCommSplit(comm_, rank_ < count ? 0 : NCCL_SPLIT_NOCOLOR, -rank_, &child, &config_));
    parents_.push_back(comm_);
    comm_ = child;
    members_.resize(static_cast<size_t>(count));
  }

  void allow_error(double relative) { error_ = relative; }

  // `calls` of them in one group, each on `each` elements.
  template <class T>
  void check_allreduce(size_t each, ncclDataType_t dtype, ncclRedOp_t op, size_t calls = 1) {
    if (comm_ == nullptr) return;
    const size_t count = each * calls;
    std::vector<T> values(count);
    for (size_t i = 0; i < count; ++i) values[i] = static_cast<T>(value_at(rank_, i));
    const size_t bytes = count * sizeof(T);
    void* buffer = nullptr;
    check(cudaMalloc(&buffer, bytes));
    check(cudaMemcpyAsync(buffer, values.data(), bytes, cudaMemcpyHostToDevice, stream_));
    check(ncclGroupStart());
    for (size_t call = 0; call < calls; ++call) {
      T* part = static_cast<T*>(buffer) + call * each;
      check(ncclAllReduce(part, part, each, dtype, op, comm_, stream_));
    }
    settle(ncclGroupEnd());
    wait();
    check(cudaMemcpy(values.data(), buffer, bytes, cudaMemcpyDeviceToHost));
    check(cudaFree(buffer));
    for (size_t i = 0; i < count; ++i) {
      int expected = 0;
      for (const int rank : members_) {
        expected = op == ncclSum ? expected + value_at(rank, i) : std::max(expected, value_at(rank, i));
      }
      if (!(std::abs(static_cast<double>(values[i]) - expected) <= error_ * expected))
        fail("element " + std::to_string(i) + " of " + std::to_string(count) + " is wrong");
    }
    bytes_ += bytes;
  }

  void finish() {
    if (comm_ != nullptr) check(ncclCommDestroy(comm_));
    std::for_each(parents_.rbegin(), parents_.rend(),
                  [](ncclComm_t parent) { check(ncclCommDestroy(parent)); });
    printf("all-reduced %zu bytes\n", bytes_);
  }

 private:
  // A non-blocking call may still be at work when it has given success.
  void settle(ncclResult_t result) {
    check(result);
    do {
      std::this_thread::yield();
      check(ncclCommGetAsyncError(comm_, &result));
    } while (result == ncclInProgress);
    check(result);
  }

  // After a network error the kernel spins for ever, so the stream alone would never say.
  void wait() {
    cudaError_t state = cudaErrorNotReady;
    while ((state = cudaStreamQuery(stream_)) == cudaErrorNotReady) {
      ncclResult_t error = ncclSuccess;
      check(ncclCommGetAsyncError(comm_, &error));
      check(error);
      std::this_thread::yield();
    }
    check(state);
  }

  int rank_ = std::stoi(variable("RANK"));
  int ranks_ = std::stoi(variable("WORLD_SIZE"));
  cudaStream_t stream_ = nullptr;
  ncclComm_t comm_ = nullptr;
  ncclConfig_t config_ = NCCL_CONFIG_INITIALIZER;
  std::vector<ncclComm_t> parents_;
  std::vector<int> members_;
  size_t bytes_ = 0;
  double error_ = 0;
};

}  // namespace

int main(int argc, char** argv) {
  const std::string task = argc > 1 ? argv[1] : "types";
  Rank rank(task != "non-blocking-split");
  if (task == "types") {
    for (const size_t count : {1, 1000, 300'007, 4 << 20}) {
      rank.check_allreduce<float>(count, ncclFloat32, ncclSum);
      rank.check_allreduce<int32_t>(count, ncclInt32, ncclMax);
    }
    rank.check_allreduce<double>(100'003, ncclFloat64, ncclSum);
  } else if (task == "split" || task == "non-blocking-split") {
    const int ranks = std::stoi(variable("WORLD_SIZE"));
    for (const int count : {ranks, ranks - 1}) {
      rank.split(count);
      rank.check_allreduce<float>(1 << 20, ncclFloat32, ncclSum);
    }
  } else if (task == "groups") {
    // Enough of them that the first, which NCCL 2.21 pads, does not count.
    for (int i = 0; i < 20; ++i) rank.check_allreduce<float>(256, ncclFloat32, ncclSum, 200);
  } else if (task == "just-under-64k") {
    for (const size_t calls : {1, 8, 200}) rank.check_allreduce<float>(16'383, ncclFloat32, ncclSum, calls);
  } else if (task == "buckets" || task == "rounded-buckets") {
    if (task != "buckets") rank.allow_error(0.01);  // two roundings to bf16
    for (int i = 0; i < 2; ++i) rank.check_allreduce<float>((25 << 20) / sizeof(float), ncclFloat32, ncclSum);
  } else {
    fail("there is no task " + task);
  }
  rank.finish();
}
