#include <sys/mman.h>

#include <cstring>
#include <optional>
#include <system_error>

#include "client/cli/bench/backend.hpp"
#include "common/base/text.hpp"

namespace allsum::cli {
namespace {

class HostBackend final : public BenchBackend {
 public:
  HostBackend(Communicator& comm, size_t bytes) : comm_(comm), size_(std::max<size_t>(bytes, 1)) {
    void* memory = mmap(nullptr, size_, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (memory == MAP_FAILED) {
      throw std::system_error(errno, std::generic_category(), "cannot get " + format_bytes(bytes));
    }
    madvise(memory, size_, MADV_HUGEPAGE);
    memory_ = static_cast<std::byte*>(memory);
  }
  HostBackend(const HostBackend&) = delete;
  HostBackend& operator=(const HostBackend&) = delete;
  ~HostBackend() override {
    if (last_) comm_.abort();  // an exception left calls in flight
    munmap(memory_, size_);
  }

  void write(size_t offset, std::span<const std::byte> bytes) override {
    std::memcpy(memory_ + offset, bytes.data(), bytes.size());
  }

  void read(size_t offset, std::span<std::byte> bytes) override {
    std::memcpy(bytes.data(), memory_ + offset, bytes.size());
  }

  void post(const Collective& call, size_t in, size_t out) override {
    last_ = start(call, memory_ + in, memory_ + out);
  }

  void wait() override {
    if (last_) last_->wait();  // calls finish in the order posted
    last_.reset();
  }

  std::vector<ReducerTraffic> traffic() const override { return traffic_of(comm_.get()); }

 private:
  Request start(const Collective& call, const void* in, void* out) {
    const auto dtype = static_cast<allsum_dtype>(call.dtype);
    const auto op = static_cast<allsum_op>(call.op);
    switch (call.kind) {
      case proto::Kind::kAllReduce:
        return comm_.iallreduce(in, out, call.count, dtype, op);
      case proto::Kind::kReduceScatter:
        return comm_.ireduce_scatter(in, out, call.count, dtype, op);
      case proto::Kind::kAllGather:
        return comm_.iallgather(in, out, call.count, dtype);
      case proto::Kind::kBroadcast:
        return comm_.ibroadcast(in, out, call.count, dtype, call.root);
      case proto::Kind::kReduce:
        return comm_.ireduce(in, out, call.count, dtype, op, call.root);
      case proto::Kind::kBarrier:
        break;
    }
    return comm_.ibarrier();
  }

  Communicator& comm_;
  size_t size_;
  std::byte* memory_ = nullptr;
  std::optional<Request> last_;
};

}  // namespace

std::vector<ReducerTraffic> traffic_of(const allsum_comm* comm) {
  allsum_counters pool{sizeof pool};
  check(allsum_comm_counters(comm, &pool));
  std::vector<ReducerTraffic> reducers;
  for (int index = 0; index < pool.reducers; ++index) {
    allsum_reducer_counters counters{sizeof counters};
    if (allsum_comm_reducer_counters(comm, index, &counters) != ALLSUM_OK) break;  // the pool has just shrunk
    reducers.push_back({counters.address, counters.bytes_sent, counters.bytes_received, counters.id});
  }
  return reducers;
}

std::unique_ptr<BenchBackend> make_host_backend(Communicator& comm, size_t bytes) {
  return std::make_unique<HostBackend>(comm, bytes);
}

}  // namespace allsum::cli
