// An ordinary NCCL program, which knows nothing of allsum: one rank, on GPU 0, checking its all-reduces.
// It takes RANK, WORLD_SIZE and RENDEZVOUS, a file for NCCL's id, and prints the bytes that it all-reduced.
#include <cuda_runtime.h>
#include <nccl.h>

#include <algorithm>
#include <chrono>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <filesystem>
#include <fstream>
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
  if (result != ncclSuccess) fail(ncclGetErrorString(result));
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
  Rank() {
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
    check(ncclCommInitRank(&comm_, ranks_, id, rank_));
  }

  template <class T>
  void check_allreduce(size_t count, ncclDataType_t dtype, ncclRedOp_t op) {
    std::vector<T> values(count);
    for (size_t i = 0; i < count; ++i) values[i] = static_cast<T>(value_at(rank_, i));
    const size_t bytes = count * sizeof(T);
    void* buffer = nullptr;
    check(cudaMalloc(&buffer, bytes));
    check(cudaMemcpyAsync(buffer, values.data(), bytes, cudaMemcpyHostToDevice, stream_));
    check(ncclAllReduce(buffer, buffer, count, dtype, op, comm_, stream_));
    wait();
    check(cudaMemcpy(values.data(), buffer, bytes, cudaMemcpyDeviceToHost));
    check(cudaFree(buffer));
    for (size_t i = 0; i < count; ++i) {
      int expected = 0;
      for (int rank = 0; rank < ranks_; ++rank) {
        expected = op == ncclSum ? expected + value_at(rank, i) : std::max(expected, value_at(rank, i));
      }
      if (values[i] != static_cast<T>(expected))
        fail("element " + std::to_string(i) + " of " + std::to_string(count) + " is wrong");
    }
    bytes_ += bytes;
  }

  void finish() {
    check(ncclCommDestroy(comm_));
    printf("all-reduced %zu bytes\n", bytes_);
  }

 private:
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
  size_t bytes_ = 0;
};

}  // namespace

int main() {
  Rank rank;
  for (const size_t count : {1, 1000, 300'007, 4 << 20}) {
    rank.check_allreduce<float>(count, ncclFloat32, ncclSum);
    rank.check_allreduce<int32_t>(count, ncclInt32, ncclMax);
  }
  rank.check_allreduce<double>(100'003, ncclFloat64, ncclSum);
  rank.finish();
}
