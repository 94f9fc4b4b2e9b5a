// The fake CUDA's model of a GPU.
#pragma once

#include <array>
#include <atomic>
#include <condition_variable>
#include <deque>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <set>
#include <thread>
#include <utility>
#include <vector>

#include "tests/cuda/fake_cuda/fake_cuda.hpp"

namespace allsum::fake_cuda {

[[noreturn]] void misuse(const char* what);

struct Device {
  int ordinal() const;
  // Runs `change` under the lock, and wakes the streams.
  void update(const std::function<void()>& change);
  void count(int Activity::* counter, int change) {
    update([&] { activity.*counter += change; });
  }
  void synchronize();
  CUstream resolve(CUstream stream);  // null is the default stream

  std::mutex driver_lock;  // held through every call; cuMemFree keeps it until the GPU is idle
  std::array<std::mutex, 2> copy_engines;
  std::atomic<bool> faulted = false;
  std::atomic<bool> nccl_broken = false;

  std::mutex mutex;
  std::condition_variable changed;
  Activity activity;
  std::set<Work> holds;
  std::map<std::string, int> calls_until_failure;
  uint64_t submitted = 0;
  uint64_t completed = 0;
  uint64_t streams_made = 0;
  CUstream default_stream = nullptr;
};

int gpu_count();
Device& device_at(int ordinal);

// The calling thread's stack of contexts. A context is its device.
std::vector<Device*>& contexts();

// Runs a call's body on the current device, unless there is none or it is to fail.
CUresult enter(const char* function, const std::function<CUresult(Device&)>& body);

enum class Memory { kUnknown, kDevice, kPinned };
Memory kind_of(CUdeviceptr address);
CUdeviceptr allocate(Device& device, Memory kind, size_t bytes);
void release(Device& device, CUdeviceptr address);
// Translates a pointer to the host memory behind it. The range must lie in one allocation, which
// must be pinned or this device's.
std::byte* contents(const Device& device, Memory kind, CUdeviceptr address, size_t bytes);

void queue_copy(CUstream stream, CUdeviceptr to, CUdeviceptr from, size_t bytes);

}  // namespace allsum::fake_cuda

struct CUstream_st {
  using Device = allsum::fake_cuda::Device;
  using Work = allsum::fake_cuda::Work;

  explicit CUstream_st(Device& owner);
  ~CUstream_st();

  void queue(Work work, std::function<void()> body);
  bool idle();
  void synchronize();

  Device& device;
  std::atomic<bool> capturing = false;

 private:
  struct Item {
    Work work;
    uint64_t number;
    std::function<void()> body;
  };
  void serve(uint64_t seed);

  // Under the device's mutex.
  std::deque<Item> items_;
  bool stopping_ = false;
  std::condition_variable has_items_;
  std::thread thread_;
};
