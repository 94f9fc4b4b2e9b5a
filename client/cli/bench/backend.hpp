// Where the benchmark's buffers live, and how a call on them is posted.
#pragma once

#include <allsum/allsum.hpp>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "proto/types.hpp"

namespace allsum::cli {

// One collective, with `count` as the C API means it.
struct Collective {
  proto::Kind kind = proto::Kind::kAllReduce;
  proto::Dtype dtype = proto::Dtype::kFloat32;
  proto::Op op = proto::Op::kSum;
  int root = 0;
  size_t count = 0;
};

// Payload between workers and one reducer, from the workers' side.
struct ReducerTraffic {
  std::string address;
  uint64_t sent = 0;
  uint64_t received = 0;
  uint64_t id = 0;

  // Ranks may know a reducer by different addresses, and one that starts again keeps only its address.
  bool is_same_as(const ReducerTraffic& other) const {
    return address == other.address || (id != 0 && id == other.id);
  }
};

inline constexpr size_t kBlockBytes = size_t{256} << 10;  // the most for one `write` or `read`

// Owns one range of host or GPU memory. The caller addresses it by byte offsets, through `write` and `read`.
class BenchBackend {
 public:
  virtual ~BenchBackend() = default;

  virtual void write(size_t offset, std::span<const std::byte> bytes) = 0;
  virtual void read(size_t offset, std::span<std::byte> bytes) = 0;
  virtual void post(const Collective& call, size_t in, size_t out) = 0;
  // Waits for every call that was posted.
  virtual void wait() = 0;
  // This rank's totals so far, for each reducer.
  virtual std::vector<ReducerTraffic> traffic() const = 0;
  // 0 for host memory.
  virtual int gpus_per_node() const { return 0; }
  // For GPU memory: the place of this rank's node in the reducers' order of addition.
  virtual int node() const { return 0; }
};

std::vector<ReducerTraffic> traffic_of(const allsum_comm* comm);

std::unique_ptr<BenchBackend> make_host_backend(Communicator& comm, size_t bytes);
// With `own_workers`, ranks that outnumber this machine's GPUs share them, and pose as further nodes.
std::unique_ptr<BenchBackend> make_cuda_backend(const Options& join_options, bool own_workers, size_t bytes);

}  // namespace allsum::cli
