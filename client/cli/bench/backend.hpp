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
struct Call {
  proto::Kind kind = proto::Kind::kAllReduce;
  proto::Dtype dtype = proto::Dtype::kFloat32;
  proto::Op op = proto::Op::kSum;
  int root = 0;
  size_t count = 0;
};

// Payload between workers and one reducer, from the workers' side.
struct Traffic {
  std::string address;
  uint64_t sent = 0;
  uint64_t received = 0;
};

// Owns one stretch of memory, which the caller addresses by byte offsets and never touches itself.
class Backend {
 public:
  virtual ~Backend() = default;

  virtual void write(size_t offset, std::span<const std::byte> bytes) = 0;
  virtual void read(size_t offset, std::span<std::byte> bytes) = 0;
  virtual void post(const Call& call, size_t in, size_t out) = 0;
  // Until all that was posted has finished.
  virtual void wait() = 0;
  // This rank's so far, for each reducer of the pool.
  virtual std::vector<Traffic> traffic() const = 0;
  // 0 for host memory.
  virtual int gpus_per_node() const { return 0; }
};

std::vector<Traffic> traffic_of(const allsum_comm* comm);

std::unique_ptr<Backend> make_host_backend(Communicator& comm, size_t bytes);
// With `own_workers`, ranks beyond this machine's number of GPUs use them again, as further nodes.
std::unique_ptr<Backend> make_cuda_backend(const Options& joining, bool own_workers, size_t bytes);

}  // namespace allsum::cli
