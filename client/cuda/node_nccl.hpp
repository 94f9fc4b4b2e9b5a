// The NCCL communicator of a node's GPUs.
//
// It is a non-blocking one, and one thread of ours makes every call on it. NCCL allows an abort only on those
// terms. It also keeps our launches out of an ncclGroupStart that the caller has open, which would hold them
// back until after the copies that depend on them.
#pragma once

#include <condition_variable>
#include <functional>
#include <mutex>
#include <span>
#include <thread>

#include "client/cuda/call.hpp"
#include "client/cuda/call_outcomes.hpp"
#include "client/cuda/gpu.hpp"

namespace allsum::cuda {

class NodeNccl {
 public:
  NodeNccl(const Gpu& gpu, CallOutcomes& outcomes);
  NodeNccl(const NodeNccl&) = delete;
  NodeNccl& operator=(const NodeNccl&) = delete;
  ~NodeNccl();

  // These two report to the ledger, and do nothing once it holds a failure.
  void join(const CudaSettings& settings, const Topology& topology, const ncclUniqueId& id);
  // Returns when the steps are in the stream.
  void launch(std::span<const GpuCall> steps, CUstream stream, Seconds limit);

 private:
  void run_on_thread(const std::function<void()>& task);
  void serve(const Gpu& gpu);
  void attempt(const std::function<void()>& task);
  void wait_until_done(ncclComm_t comm, ncclResult_t result, const char* action, Seconds limit);
  void split(const CudaSettings& settings, const Topology& topology, ncclConfig_t& config);
  void abort();
  void close();

  CallOutcomes& outcomes_;
  ncclComm_t comm_ = nullptr;  // the thread's

  std::mutex mutex_;
  std::condition_variable changed_;
  const std::function<void()>* task_ = nullptr;
  bool ended_ = false;
  std::thread thread_;
};

}  // namespace allsum::cuda
