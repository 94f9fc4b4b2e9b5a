// The NCCL communicator of a node's GPUs.
//
// It is non-blocking, and one thread of ours makes every call on it, because NCCL allows an abort only then.
// The thread also keeps our launches out of an ncclGroupStart that the caller has open, which would hold them
// back until after the copies that depend on them.
#pragma once

#include <condition_variable>
#include <functional>
#include <mutex>
#include <span>

#include "client/cuda/call.hpp"
#include "client/cuda/call_outcomes.hpp"
#include "client/cuda/gpu.hpp"
#include "client/cuda/scoped_thread.hpp"
#include "common/base/thread_checker.hpp"

namespace allsum::cuda {

class NodeNccl {
 public:
  NodeNccl(const Gpu& gpu, CallOutcomes& outcomes);

  // These two record errors in the CallOutcomes, and do nothing once a failure is recorded.
  void join(const CudaSettings& settings, const Topology& topology, const ncclUniqueId& id);
  // Returns when the steps are in the stream.
  void launch(std::span<const GpuCall> steps, CUstream stream, Seconds limit);

 private:
  void run_on_thread(const std::function<void()>& task);
  void serve(const Gpu& gpu, const std::stop_token& stop);
  void attempt(const std::function<void()>& task);
  void await(ncclComm_t comm, ncclResult_t result, const char* action, Seconds limit);
  void split(const CudaSettings& settings, const Topology& topology, ncclConfig_t& config);
  void abort();

  CallOutcomes& outcomes_;
  ThreadChecker thread_checker_;
  ncclComm_t comm_ = nullptr;  // used by `thread_` only

  std::mutex mutex_;
  std::condition_variable_any changed_;
  const std::function<void()>* task_ = nullptr;
  bool ended_ = false;
  ScopedThread thread_;
};

}  // namespace allsum::cuda
