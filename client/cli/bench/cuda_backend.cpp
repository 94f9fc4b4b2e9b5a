#include <allsum/cuda.h>

#include <cstring>

#include "client/cli/bench/backend.hpp"
#include "client/cuda/gpu.hpp"
#include "common/base/text.hpp"
#include "common/config/launcher.hpp"

namespace allsum::cli {
namespace {

using cuda::address_of;
using cuda::driver;

void check_call(allsum_status status) {
  if (status != ALLSUM_OK) throw Error(status, allsum_cuda_last_error());
}

class CudaBackend final : public BenchBackend {
 public:
  CudaBackend(const Options& join_options, const allsum_cuda_options& cuda_options, size_t bytes)
      : gpu_(cuda_options.device),
        memory_(cuda::allocate_on_device(std::max<size_t>(bytes, 1), "the buffers")) {
    allsum_cuda_comm* comm = nullptr;
    check_call(allsum_cuda_comm_create(&join_options, &cuda_options, &comm));
    comm_.reset(comm);
    check_call(allsum_cuda_comm_counters(comm, &shape_));
  }
  CudaBackend(const CudaBackend&) = delete;
  CudaBackend& operator=(const CudaBackend&) = delete;
  ~CudaBackend() override {
    if (in_flight_) allsum_cuda_comm_abort(comm_.get());  // an exception left calls in flight
  }

  void write(size_t offset, std::span<const std::byte> bytes) override {
    std::memcpy(bounce_.get(), bytes.data(), bytes.size());
    copy(at(offset), bounce_.get(), bytes.size());
  }

  void read(size_t offset, std::span<std::byte> bytes) override {
    copy(bounce_.get(), at(offset), bytes.size());
    std::memcpy(bytes.data(), bounce_.get(), bytes.size());
  }

  void post(const Collective& call, size_t in, size_t out) override {
    in_flight_ = true;
    check_call(start(call, at(in), at(out)));
  }

  void wait() override {
    cuda::check(driver().cuStreamSynchronize(stream_.get()), "wait for the GPU");
    check_call(allsum_cuda_comm_error(comm_.get()));
    in_flight_ = false;
  }

  std::vector<ReducerTraffic> traffic() const override {
    const allsum_comm* network = allsum_cuda_comm_network(comm_.get());
    return network ? traffic_of(network) : std::vector<ReducerTraffic>();
  }

  int gpus_per_node() const override { return shape_.gpus_per_node; }

  int node() const override {
    const allsum_comm* network = allsum_cuda_comm_network(comm_.get());
    return network ? allsum_comm_rank(network) : 0;
  }

 private:
  void* at(size_t offset) const { return static_cast<std::byte*>(memory_.get()) + offset; }

  void copy(void* to, const void* from, size_t bytes) {
    cuda::check(driver().cuMemcpyAsync(address_of(to), address_of(from), bytes, stream_.get()), "copy");
    wait();
  }

  allsum_status start(const Collective& call, const void* in, void* out) const {
    const auto dtype = static_cast<int>(call.dtype);
    const auto op = static_cast<int>(call.op);
    allsum_cuda_comm* comm = comm_.get();
    switch (call.kind) {
      case proto::Kind::kReduceScatter:
        return allsum_cuda_reduce_scatter(in, out, call.count, dtype, op, comm, stream_.get());
      case proto::Kind::kAllGather:
        return allsum_cuda_allgather(in, out, call.count, dtype, comm, stream_.get());
      case proto::Kind::kBroadcast:
        return allsum_cuda_broadcast(in, out, call.count, dtype, call.root, comm, stream_.get());
      case proto::Kind::kReduce:
        return allsum_cuda_reduce(in, out, call.count, dtype, op, call.root, comm, stream_.get());
      default:  // a barrier is an all-reduce of no elements
        return allsum_cuda_allreduce(in, out, call.count, dtype, op, comm, stream_.get());
    }
  }

  cuda::Gpu gpu_;
  cuda::Gpu::Scope scope_{gpu_};
  cuda::DeviceMemory memory_;
  cuda::PinnedMemory bounce_ = cuda::allocate_pinned(kBlockBytes, "the benchmark");
  cuda::GpuStream stream_ = cuda::make_stream();
  std::unique_ptr<allsum_cuda_comm, void (*)(allsum_cuda_comm*)> comm_{nullptr, allsum_cuda_comm_destroy};
  allsum_cuda_counters shape_{sizeof shape_};
  bool in_flight_ = false;
};

}  // namespace

std::unique_ptr<BenchBackend> make_cuda_backend(const Options& join_options, bool own_workers, size_t bytes) {
  const int gpus = cuda::count_gpus();
  const std::string node = cat("node-", config::local_rank() / gpus);
  allsum_cuda_options cuda_options = ALLSUM_CUDA_OPTIONS_INIT;
  cuda_options.device = config::local_rank() % gpus;
  if (own_workers) cuda_options.host_id = node.c_str();
  return std::make_unique<CudaBackend>(join_options, cuda_options, bytes);
}

}  // namespace allsum::cli
